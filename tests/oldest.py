"""A pytest plugin for transformers before 5.27, which calls a cache `past_key_values`."""

import functools

import transformers


def with_old_name(method):
    @functools.wraps(method)
    def call(*arguments, **options):
        if "cache" in options:
            options["past_key_values"] = options.pop("cache")
        return method(*arguments, **options)

    return call


transformers.PreTrainedModel.__call__ = with_old_name(transformers.PreTrainedModel.__call__)
transformers.GenerationMixin.generate = with_old_name(transformers.GenerationMixin.generate)
