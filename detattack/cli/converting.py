"""`detattack visdrone-to-coco`."""

import json
from dataclasses import replace
from pathlib import Path

from detattack.data import coco, visdrone
from detattack.errors import refuse_existing
from detattack.runs.folder import write_atomically


def visdrone_to_coco(folder: Path, out: Path) -> str:
    """Write a COCO file whose image paths start from the file's own folder, and return what to tell the user.

    Args:
        folder: of VisDrone2019-DET, with `images/` and `annotations/`.
        out: the JSON file, which must not exist.
    """
    refuse_existing(out)
    data = visdrone.load(folder, None)
    content = coco.as_coco(replace(data, image_ids=list(range(1, len(data.items) + 1))), out.absolute().parent)
    write_atomically(out, [json.dumps(content).encode()], out.with_name(f".{out.name}.part"))
    counts = f"{len(content['images'])} images, {len(content['annotations'])} boxes"
    return "\n".join([f"wrote {out}: {counts}", *data.remarks()])
