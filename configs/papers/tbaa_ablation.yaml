# TBAA with each of its parts switched off. For `cls`, with --model repeated.
attack: [mi-fgsm, tbaa-no-abn, tbaa-no-st, tbaa-no-qhm, tbaa]
eps: 0.06
surrogates: each
