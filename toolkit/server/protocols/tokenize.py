"""The body of a request to /tokenize, as vLLM takes it."""

from typing import Annotated, Literal

from pydantic import Field

from graphswitch.server.errors import ApiError
from graphswitch.server.limits import MAX_TEXT_TO_TOKENIZE

from .conversation import Conversation
from .fields import Body, Json, List, Sampling


class TokenizeBody(Body):
    prompt: Annotated[str | None, Field(max_length=MAX_TEXT_TO_TOKENIZE)] = None
    messages: List[Json] | None = None
    tools: List[Json] = []
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_special_tokens: Literal[True] = True

    def conversation(self) -> Conversation | None:
        """None if it has a `prompt` instead."""
        for_messages = self.model_fields_set & {"messages", "tools", "chat_template_kwargs", "continue_final_message"}
        if self.prompt is not None and not for_messages:
            return None
        if self.prompt is not None or self.messages is None:
            raise ApiError(400, "give either prompt, or messages with their tools and options", "prompt")
        return Conversation(
            Sampling(model=self.model),
            self.messages,
            tools=self.tools,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=self.chat_template_kwargs,
        )
