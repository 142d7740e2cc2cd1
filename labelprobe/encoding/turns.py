"""A chat's turns as text columns, so that a chat template puts each where it belongs."""

from dataclasses import replace

from labelprobe.data.nesting import REPLY
from labelprobe.data.task import Task

ROLES = ("system", "user", "assistant")


def in_turns(task: Task) -> Task:
    """The task with a text column for each turn before the reply, if all its chats have the same turns."""
    if not task.reading or task.reading.chat != "messages" or len(task.text_columns) != 1:
        return task
    splits = list(task.splits.values())
    chat = task.text_columns[0]
    turns = [name for name in splits[0].fields if name.startswith(f"{chat}.") and name != f"{chat}.{REPLY}"]
    if len(turns) < 2:
        return task
    if not all(map(_role, turns)):
        notice = "The chats have turns of tools or other roles, so each one's turns are joined into one from the user."
        return replace(task, notices=(*task.notices, notice))
    if not all(all(split.fields.get(name, [""])) for split in splits for name in turns):
        notice = "The chats differ in their turns, so each one's turns are joined into one from the user."
        return replace(task, notices=(*task.notices, notice))
    return replace(task, text_columns=tuple(turns))


def turn_roles(task: Task) -> tuple[str, ...]:
    """Who speaks in each text column. Any other text is one turn from the user."""
    roles = tuple(map(_role, task.text_columns))
    is_chat = task.reading and task.reading.chat == "messages" and len(roles) > 1 and all(roles)
    return roles if is_chat else ("user",)


def _role(column: str) -> str:
    role = column.rpartition(".")[2].partition("_")[0]
    return role if role in ROLES else ""
