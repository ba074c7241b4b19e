"""The kinds of input. Each module here has an `InputKind`, and the `Preprocessing` that it fits."""

from datjax.data.kinds import arrays, audio, images, table, text
from datjax.data.kinds.base import InputKind
from datjax.data.listings.media import Medium
from datjax.support.former_rules import Former, FormerRules

KINDS: dict[str, InputKind] = {
    kind.name: kind for kind in (images.KIND, audio.KIND, text.KIND, table.KIND, arrays.KIND)
}


def known_media(former_rules: FormerRules = ()) -> list[Medium]:
    """Return the kinds of file that a folder or a manifest may hold. The first wins a tie."""
    if Former.PLAIN_IMAGES in former_rules:
        return [images.USUAL_IMAGES]
    return [kind.medium for kind in KINDS.values() if kind.medium]
