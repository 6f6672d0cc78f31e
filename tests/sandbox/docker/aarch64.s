// The source of the aarch64 program in sandbox/docker/syscalls.py.
    mov x19, 0x410000
next:
    mov x1, x19
    mov x2, 56
    bl fill
    ldr x2, [x19, 48]
    bl fill
    ldp x8, x0, [x19]
    ldp x1, x2, [x19, 16]
    ldp x3, x4, [x19, 32]
    svc 0
    str x0, [x19]
    mov x8, 64
    mov x0, 1
    mov x1, x19
    mov x2, 8
    svc 0
    b next
more:
    mov x8, 63
    mov x0, 0
    svc 0
    cmp x0, 0
    b.le exit
    add x1, x1, x0
    sub x2, x2, x0
fill:
    cbnz x2, more
    ret
exit:
    mov x8, 93
    svc 0
