# TBAA's ensemble table: each model is attacked through all the others. For `cls`, with --model repeated.
attack: [mi-fgsm, dim, tbaa]
eps: 0.06
surrogates: leave-one-out
