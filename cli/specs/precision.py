"""What `check` and `profile` say of bf16."""


def advice(gain: float | None) -> list[str]:
    if gain is None:
        return []
    if gain < 1.15:
        return ["Precision: on this CPU, bf16 should halve the activations' memory, but gain little or no speed."]
    return [f"Precision: on this CPU, `train.precision: bf16` should train about {gain:g} times as fast as `fp32`."]
