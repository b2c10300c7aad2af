"""Convert a VisDrone2019-DET folder to a COCO file whose image paths start from the file's own folder."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from detattack.data import coco, visdrone
from detattack.errors import InputError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds images/ and annotations/")
    parser.add_argument("out", type=Path, help="the JSON file to write")
    args = parser.parse_args()
    try:
        if args.out.exists():
            raise InputError(f"{args.out}: exists already")
        data = visdrone.load(args.folder, None)
        content = coco.as_coco(replace(data, image_ids=list(range(1, len(data.items) + 1))), args.out.absolute().parent)
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(json.dumps(content), encoding="utf-8")
    except (InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    print(
        f"wrote {args.out}: {len(content['images'])} images, {len(content['annotations'])} boxes",
        *data.remarks(),
        sep="\n",
    )


if __name__ == "__main__":
    main()
