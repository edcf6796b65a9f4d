"""Runs the user's model a second time, op by op, without affecting the training.

`step_buffer` keeps what a step needs to run again, as a `snapshot`. `sandbox` runs an experiment in
isolation, `model_copy` gives it a model, and a subclass of `op_tracer.OpTracer` records its ops.

A `ReplayError` raised here is a clause in which "it" is the replay or the model. The caller embeds
the clause in a sentence, such as "The model cannot be traced, because ...".
"""
