"""Every built-in defence on full-size frames: the attack that knows of it, by itself, beside the one that does not."""

from benchmarks.common import arguments, detect, every, models, row, scratch, target
from detattack.core.defences import DEFENCES

if __name__ == "__main__":
    args = arguments(__doc__, list(DEFENCES), every=12, eps="2/255", attack="untargeted", model="yolov5nu")
    with scratch() as folder:
        options = {"data": every(args.every, args.shared, folder), **models(args.shared, [args.model])}
        for name in args.parts:
            report = detect(defence=name, eps=args.eps, attack=args.attack, **options)
            unaware, aware = (report[side]["adversarial"]["ap50"] for side in ("unaware", "aware"))
            row(name, f"{report['images']} images: AP50 clean, unaware, aware", report["clean"]["ap50"], unaware, aware)
            target("AP50 that the aware attack leaves", aware, at_most=round(unaware, 6))
