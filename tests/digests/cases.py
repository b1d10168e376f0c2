"""Lists the workloads, machines and models whose behaviour is frozen."""

from dataclasses import replace

from autosched.devices.catalogue import CATALOGUE
from autosched.devices.machine import Machine
from autosched.devices.precision import LOOSEST
from autosched.workloads.lines import parse_line
from tests import models
from tests.support import CPUS

MACHINES = {
    "avx2": Machine(CPUS["avx2"], 2),
    "avx512": Machine(CPUS["avx512"], 1),
    "neon": Machine(CPUS["neon"], 4),
    "a100": Machine(CATALOGUE["a100"][0]).allowing(LOOSEST),
    "v100": Machine(CATALOGUE["v100"][0]),
}

_CONV = "cudnn_convolution_op_float"
_STEP_1 = "ws+1_1|wd+1_1"
_BLOCKED = "l+nchwc_nchwc"
_LINES = [
    f"{_CONV}|i+1_64_28_28|w+64_64_3_3|o+1_64_28_28|{_STEP_1}|p+1_1",
    f"{_CONV}|i+1_32_14_14|w+48_32_3_3|o+1_48_14_14|{_STEP_1}|p+1_1|{_BLOCKED}|e+bias_add_relu",
    f"{_CONV}|i+2_13_9_11|w+19_13_3_3|o+2_19_7_9|{_STEP_1}|p+0_0|e+bias_clip_-0.25_0.5",
    f"{_CONV}|i+1_3_64_64|w+32_3_7_7|o+1_32_32_32|ws+2_2|wd+1_1|p+3_3|l+nchw_nchwc|e+bias_relu",
    f"{_CONV}|i+1_256_14_14|w+512_256_1_1|o+1_512_7_7|ws+2_2|wd+1_1|p+0_0|e+add",
    f"{_CONV}|i+1_64_56_56|w+256_64_1_1|o+1_256_56_56|{_STEP_1}|p+0_0",
    f"{_CONV}|i+2_14_13_11|w+22_7_1_1|o+2_22_13_11|{_STEP_1}|p+0_0|g+2|e+bias_add_relu",
    f"{_CONV}|i+1_32_14_14|w+32_1_3_3|o+1_32_14_14|{_STEP_1}|p+1_1|g+32|{_BLOCKED}|e+bias_relu",
    f"{_CONV}|i+1_10_15_15|w+10_1_5_5|o+1_10_8_8|ws+2_2|wd+1_1|p+2_2|g+10|e+add_clip_-inf_6.0",
    "dense_float|i+128_384|w+384_1536|o+128_1536|e+bias",
    "dense_float|i+7_67|w+67_45|o+7_45|e+bias_add_relu",
    "dense_float|i+51_64|w+64_96|o+51_96|r+any|e+bias_gelu",
    "batch_matmul_float|i+12_64_32|w+12_32_50|o+12_64_50|e+add",
    "batch_matmul_float|i+6_8_32|w+6_32_24|o+6_8_24",
    f"{_CONV}|i+1_4_6_48|w+4_1_3_3|o+1_4_6_48|{_STEP_1}|p+1_1|g+4|e+bias_relu",
    "pool_float|i+1_32_28_28|w+3_3|o+1_32_14_14|ws+2_2|wd+1_1|p+1_1|f+max",
    f"pool_float|i+1_32_9_9|w+9_9|o+1_32_1_1|{_STEP_1}|p+0_0|f+mean|{_BLOCKED}",
    "elementwise_float|o+48_100|x0+4800_0_100_1|x1+100_0_0_1|f+add_0_1_erf_2_mul_2_3_max_4_1",
    "elementwise_float|o+500|x0+500_0_1|f+sigmoid_0_tanh_1_exp_2_log_3_sqrt_4_neg_5_abs_6_min_7_0",
    "elementwise_float|o+4_30_16|x0+1920_0_480_1_30|x1+1_0_0_0_0|f+div_0_1_sub_2_0",
    "reduce_float|i+128_384_1|f+mean",
    "reduce_float|i+3_20_50|f+max",
    "row_norm_float|i+37_100|f+softmax",
    "row_norm_float|i+128_384|f+layer",
    "concat_float|n+6|i+40_7_64",
    "group_norm_float|i+1_32_14_14|g+8|l+nchwc|e+relu",
    "group_norm_float|i+2_6_19_21|g+3|eps+0.001|e+add",
    "resize_float|i+1_32_7_7|o+14_14|w+2_2|l+nchwc",
    "resize_float|i+2_3_9_11|o+20_30|w+4_1",
    "depth_to_space_float|i+1_64_8_8|o+14_14|ws+2_2|p+1_1|l+nchwc|e+relu",
    "depth_to_space_float|i+2_18_9_20|o+18_58|ws+2_3|p+0_1",
    "expression|x0+float32_48_20|x1+float32_32_20|t0+float32_48_32|y0+float32_48_32"
    "|f+t0=sum(fabs(x0[i0,k0]-x1[i1,k0]),k0=20);y0=sqrt(t0[i0,i1])",
    "dense_float|i+20_67|w+67_48|o+20_48|order+km_nk_mn",
    f"{_CONV}|i+1_16_9_9|w+24_16_3_3|o+1_24_9_9|{_STEP_1}|p+1_1|order+nhwc_hwio_nhwc",
    f"{_CONV}|i+1_8_9_9|w+8_1_3_3|o+1_8_9_9|{_STEP_1}|p+1_1|g+8|order+nchw_hwoi_nchw",
    "elementwise_float|o+256|x0+256_0_1|c+0.0|f+max_0_1_tanh_2|y+2",
]
WORKLOADS = [parse_line(line) for line in _LINES]

# INT8 and BF16 have machines of their own, with every optional instruction set between them.
_X86 = frozenset(["avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16"])
NARROW_MACHINES = {
    "avx2": MACHINES["avx2"],
    "amx": Machine(replace(CPUS["avx512"], features=_X86), 1),
    "i8mm": Machine(replace(CPUS["neon"], features=frozenset(["asimddp", "i8mm"])), 4),
}
_LAST = "l+nhwc_nhwc"
_3X3 = f"i+1_32_14_14|w+48_32_3_3|o+1_48_14_14|{_STEP_1}|p+1_1|{_LAST}"
_NARROW_LINES = [
    f"cudnn_convolution_op_int8|{_3X3}|e+bias_add|q+requantized",
    f"cudnn_convolution_op_bfloat16|{_3X3}|e+bias_relu",
    f"cudnn_convolution_op_int8|i+1_19_9_9|w+19_1_3_3|o+1_19_9_9|{_STEP_1}|p+1_1|g+19|{_LAST}",
    "dense_int8|i+64_256|w+256_128|o+64_128|e+bias|t+uint8_float32",
    "byte_range_float|i+5000",
    "attention_bfloat16|s+4_50_32_50_32|n+2_2|add0+100_0_50_0_0",
    "attention_float|s+4_50_32_50_32|add0+2500_0_0_50",
]
NARROW_WORKLOADS = [parse_line(line) for line in _NARROW_LINES]
_FP16_LINES = [
    f"cudnn_convolution_op_float16|{_3X3}|e+bias_add_relu",
    f"{_CONV}16|i+1_3_64_64|w+32_3_7_7|o+1_32_32_32|ws+2_2|wd+1_1|p+3_3|t+float32_float32",
    f"{_CONV}16|i+1_32_9_9|w+32_1_3_3|o+1_32_9_9|{_STEP_1}|p+1_1|g+32|{_LAST}|e+bias",
    "dense_float16|i+4096_4096|w+4096_4096|o+4096_4096",
    "dense_float16|i+8_4096|w+4096_256|o+8_256|e+bias_gelu",
    "batch_matmul_float16|i+12_128_64|w+12_64_128|o+12_128_128|t+float16_float16_float32",
    "batch_matmul_float16|i+12_50_50|w+12_50_60|o+12_50_60",
]
FP16_WORKLOADS = [parse_line(line) for line in _FP16_LINES]

MODELS = {
    "residual": models.residual_net,
    "mobile": models.mobile_net,
    "branching": models.branching_net,
    "nhwc": models.nhwc_net,
    "attention": models.attention_net,
    "lstm": models.lstm_net,
    "epilogues": models.epilogue_net,
}
# A model's lines depend on the width of a vector, and on nothing else of a CPU.
MODEL_MACHINES = ("avx2", "avx512", "a100")
