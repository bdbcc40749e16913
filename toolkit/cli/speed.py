"""The line on standard error that says how fast an answer came."""

import typer


def print_speed(
    mode: str,
    prompt_tokens: int,
    start: float,
    token_times: list[float],
    acceptance_rate: float | None = None,
    cached_tokens: int = 0,
) -> None:
    first, last, count = token_times[0], token_times[-1], len(token_times)
    line = f"{mode}: {prompt_tokens:,} prompt tokens"
    if cached_tokens:
        line += f" ({cached_tokens:,} reused)"
    line += f" in {first - start:.2f} s, {count:,} new tokens"
    if last > first:
        line += f" at {(count - 1) / (last - first):.1f} tokens/s"
    typer.echo(line + drafts_accepted(acceptance_rate), err=True)


def drafts_accepted(acceptance_rate: float | None) -> str:
    return "" if acceptance_rate is None else f", {acceptance_rate:.0%} of drafts accepted"
