"""The right diagnosis of each fault in benchmarks/faults.py."""

RESIDUAL, MODULATION = "stability.fp32_residual=true", "stability.fp32_modulation=true"
PART_IN_FP32 = ["stability.fp32_modules=[part]"]
WIDENED_BY_CUDAS_AUTOCAST = ("epsilon_underflow", "overflow_inside_a_norm")  # so, no faults there
ANSWERS = {  # cause, phase, cure
    "unalignable_transcript": ("unalignable", "forward", ["stability.zero_infinity=true"]),
    "residual_overflow": ("fp16_overflow", "forward", [RESIDUAL]),
    "residual_and_gate_overflow": ("fp16_overflow", "forward", [RESIDUAL, MODULATION]),
    "linear_overflow": ("fp16_overflow", "forward", ["stability.fp32_modules=[part.project]"]),
    "attention_logit_overflow": ("fp16_overflow", "forward", PART_IN_FP32),
    "epsilon_underflow": ("fp16_underflow", "forward", PART_IN_FP32),
    "overflow_inside_a_norm": ("fp16_overflow", "forward", PART_IN_FP32),
    "mask_constant_overflow": ("fp16_overflow", "forward", PART_IN_FP32),
    "fully_masked_attention_row": ("undefined_operation", "forward", []),
    "square_root_at_zero": ("undefined_operation", "backward", []),
    "undefined_statistic": ("undefined_operation", "forward", []),
    "corrupt_input": ("bad_input", "input", []),
    "masked_class_before_ctc": ("undefined_operation", "backward", []),
    "singular_loss_weight": ("undefined_operation", "forward", []),
    "infinite_gradient_from_a_custom_op": (
        "undefined_operation",
        "backward",
        ["stability.grad_clamp=0.1", "stability.grad_clamp_modules=[part]"],
    ),
    "non_finite_weights": ("non_finite_weights", "weights", []),
    "infinite_gradient_norm": ("gradient_norm_overflow", "backward", []),
    "loss_scale_too_high": ("loss_scale_overflow", None, []),
    "no_fault": (None, None, []),
    "does_not_recur": ("not_reproduced", None, []),
}
