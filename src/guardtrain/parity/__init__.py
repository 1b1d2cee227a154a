"""Compares a module with another implementation of it, for `check_parity` and the `DivergenceProbe`.

The module under test is the *live* one, and the one that is trusted is its *reference*. Two correct
implementations never give the same bits, and no fixed tolerance suits every dtype and tensor. So an error is
measured as a *ratio* to the reference's own rounding noise, and about 1 means that they agree.

A comparison goes through these files in this order:

    capture.py  records one `Call` of the live module: inputs, weights, outputs and gradients
    pair.py     gives the reference the live weights, whatever it calls them
    measure.py  runs the reference on that call, and gets a ratio for each output and gradient
    compare.py  turns the ratios into a `Verdict`: whether they differ, where, and why
    wording.py  puts that into words
    survey/     for transformer blocks, finds by experiment which setting differs

`check.py` is `check_parity`, which makes up a call in place of recording one. It compares one pair in `layers.py`, and
whole models in `models.py` and `shells.py`, and gives a `result.py`. The others are tools:

    rerun.py    runs a call on a copy of a module, in any precision
    calling.py  adapts a call's arguments to another module's signature
    modes.py    turns dropout off, rounds matrix products or flips ReLUs, without changing a module's code
    fp8.py      models the rounding of an FP8 recipe, and watches its scales
    noise.py    computes the ratio for one tensor
    cutting.py  keeps a comparison within a memory budget
"""
