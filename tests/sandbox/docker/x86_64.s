# The source of the x86_64 program in sandbox/docker/syscalls.py.
.intel_syntax noprefix
    mov ebx, 0x410000
next:
    mov rsi, rbx
    mov edx, 56
    call fill
    mov rdx, [rbx+48]
    call fill
    mov rax, [rbx]
    mov rdi, [rbx+8]
    mov rsi, [rbx+16]
    mov rdx, [rbx+24]
    mov r10, [rbx+32]
    mov r8, [rbx+40]
    syscall
    mov [rbx], rax
    mov eax, 1
    mov edi, 1
    mov rsi, rbx
    mov edx, 8
    syscall
    jmp next
more:
    xor eax, eax
    xor edi, edi
    syscall
    test rax, rax
    jle exit
    add rsi, rax
    sub rdx, rax
fill:
    test rdx, rdx
    jnz more
    ret
exit:
    mov eax, 60
    syscall
