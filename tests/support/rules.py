"""A plugin with rules that use each part of the hook, and rules that misuse it."""

from engine import register_rule


@register_rule("restated", pure=True)
def restated(block, threshold=0.9):
    sure = [position for position in block.masked if block.confidence[position] >= threshold]
    return sure or [max(block.masked, key=block.confidence.get)]


@register_rule("rightmost")
def rightmost(block, count=1):
    return block.masked[-count:]


@register_rule("lowest_entropy")
def lowest_entropy(block):
    return [min(block.masked, key=block.entropy.get)]


@register_rule("runner_up", top_logprobs=2)
def runner_up(block):
    return {block.masked[0]: block.top_logprobs[block.masked[0]][1][0]}


@register_rule("counting")
def counting(block, first):
    """Write first, first + 1 and so on, one for each call."""
    block.state["calls"] = block.state.get("calls", 0) + 1
    return {block.masked[0]: first + block.state["calls"] - 1}


@register_rule("second_thoughts", revises=True)
def second_thoughts(block):
    """Write 20s, mask the first of them again, and then write 30 there."""
    return [dict.fromkeys(block.masked, 20), {0: None}, {0: 30}, {}][block.step]


@register_rule("returns", max_steps=5)
def returns(block, value):
    return {0: value["token"]} if isinstance(value, dict) else value


@register_rule("raises")
def raises(block):
    return 1 / (2 - block.step) and block.masked[:1]


@register_rule("pure_with_state", pure=True)
def pure_with_state(block):
    block.state["seen"] = True
