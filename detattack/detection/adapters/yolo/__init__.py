"""YOLOv5 and its forks, and the models of the ultralytics package.

`loading` is the way in. `checkpoints` turns a file into a model, `sources` reads what a model says about itself, and
`predicting` resolves its settings. There is an adapter for each kind of head, on top of `base`.
"""
