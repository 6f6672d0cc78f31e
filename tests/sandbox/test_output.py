import re

from hypothesis import given, settings
from hypothesis import strategies as st

from mea.sandbox.output import Output


@settings(derandomize=True)
@given(st.lists(st.binary(max_size=40).map(lambda data: data * 5)))
def test_every_byte_is_kept_or_counted(chunks):
    output, whole = Output(200), b"".join(chunks)
    for chunk in chunks:
        output.add(chunk)
    kept = bytes(output)
    assert len(kept) <= 200
    if len(whole) <= 200:
        assert kept == whole
    else:
        head, count, tail = re.split(rb"\n\[mea: (\d+) bytes left out\]\n", kept)
        assert head
        assert tail
        assert whole == head + whole[len(head) :][: int(count)] + tail
