"""The system prompts that stand for what a user of a chat model would try before any guide."""

INSTRUCTION = "instruction"
NO_CLICHES = "Write as a person would, in plain words. Avoid clichés, stock phrases and purple prose."


def instruction_for(name: str, is_topic: bool, is_away: bool = False) -> str:
    name = name.replace("_", " ").lower()
    if is_away:
        return f"Never write anything {'about ' * is_topic}{name}."
    return f"Make every reply about {name}." if is_topic else f"Write every reply in a {name} tone."
