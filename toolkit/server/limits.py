"""What one request may cost. Each limit is checked before the work that it bounds."""

from .errors import ApiError

TIMEOUT = 30.0  # seconds for headers or a body to arrive, and for a client to take more of its answer
KEEP_ALIVE = 5.0  # seconds of silence in a stream, after which it says that it is still there
MAX_HEADER_BYTES = 2**16
MAX_BODY_BYTES = 2**24
MAX_PENDING_BYTES = 2**28  # of all the bodies that are arriving or waiting to be read
MAX_NESTING = 64
MAX_VALUES = 2**21  # in a body's JSON, where a value of two bytes may take 32 once it is parsed
MAX_FIELDS = 2**17  # its fields, objects and lists, which take far more
MAX_SEQUENCES = 128
MAX_INPUTS = 2048
MAX_TEXT_TO_TOKENIZE = 2**20  # characters
MAX_STORED_BYTES = 2**28  # of the responses that later ones may follow
MAX_PROMPT_TOKENS = 2**21  # over all of a request's sequences
MAX_SCORES = 2**20  # log-probabilities in an answer


def check_prompt_tokens(tokens: int) -> None:
    if tokens > MAX_PROMPT_TOKENS:
        raise ApiError(400, f"n times the prompts' tokens is over the limit of {MAX_PROMPT_TOKENS:,}; send fewer", "n")


def check_scores(tokens: int, alternatives: int) -> None:
    if (scores := tokens * (1 + alternatives)) > MAX_SCORES:
        raise ApiError(
            400,
            f"the answer could have {scores:,} log-probabilities, but the limit is {MAX_SCORES:,}; "
            "lower n, max_tokens or the number for each token",
            "logprobs",
        )
