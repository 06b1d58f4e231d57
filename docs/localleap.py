"""LocalLeap (arXiv 2510.07081) commits tokens sooner where they lie near a confident one."""

from engine import register_rule


@register_rule("localleap", pure=True)
def localleap(block, anchor=0.9, relaxed=0.75, radius=4):
    confidence = block.confidence
    anchors = [position for position in block.masked if confidence[position] >= anchor]
    if not anchors:
        return [max(block.masked, key=confidence.get)]
    return [
        position
        for position in block.masked
        if confidence[position] >= min(anchor, relaxed)
        and any(abs(position - each) <= radius for each in anchors)
    ]
