"""Sampling and log-probabilities, over a prefix tree or a plain padded batch.

A tensor's suffix names its axes, so `logprobs_rt` is rows by tokens. A `1` is an axis of length one.

    r  rows (in `lora.py`, the rank)    t  tokens            n  tree nodes       v  vocabulary
    d  distributions (in attention,     c  chosen tokens     q  queries          k  keys
       the width of a head)             h  heads             g  key-value heads  i, o  a layer's inputs and outputs
    m  masks of allowed tokens          l  lanes (in `plain.py`, a padded length)
"""
