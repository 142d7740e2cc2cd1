"""Reading: how a task's data was read. A run stores it, so that new rows are read the same way."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

ChatForm = Literal["messages", "completion", "alpaca"]
GoldForm = Literal["key", "letter", "text", "from-0", "from-1"]


class Reading(BaseModel):
    """Columns are those that were used, whether they were named or found, in the first split's spelling."""

    model_config = ConfigDict(frozen=True)

    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    choices_columns: tuple[str, ...] = ()
    gold_form: GoldForm | None = None
    chat: ChatForm | None = None
    answer_pattern: str | None = None
    label_separator: str | None = None
    group_column: str | None = None
    time_column: str | None = None
    config: str | None = None
    encoding: str | None = None
    raw: bool = False
