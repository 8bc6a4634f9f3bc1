from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    """`1 row`, `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def joined(words: Sequence[str]) -> str:
    """`gpu`, `gpu and groq`, `gpu, tpu and groq`."""
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))
