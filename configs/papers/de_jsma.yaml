# DE-JSMA's source-target heat map: 100 chips, ten of each class, 900 pairs. For `cls`.
attack: de-jsma
target: all
per_class: 10
