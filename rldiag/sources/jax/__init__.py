"""Read a JAX learner by running a few of its compiled calls a second time, in NumPy, on copies of their arguments.

`marks` labels gradients and gymnax's steps as JAX traces them, and `dispatch` sees each compiled call. `interpreter`
runs a call's `programs` onto a `tape` of `nodes`, whose `rows` know their observations. `snapshots` has a whole
training in one jit send a few of its later updates to the host. `reader` follows the learner: it finds each loss's
`terms`, which are `regressions` and `surrogates`, and converts them in `targets`. `objectives` has `critics`,
`bootstraps` and `policies` experiment on them through `lifting`, and `acting` and `weights` add what else is known.
"""
