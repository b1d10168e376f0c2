"""Sets how long the thread pools of TVM and ONNX Runtime wait for work before they sleep."""

# Thread pools are told to sleep after this long, so that one cannot spin into another's turn.
SPIN_S = 0.001
# TVM counts yields and not time. Its default is over a tenth of a second.
TVM_SPIN = {"TVM_THREAD_POOL_SPIN_COUNT": "1000"}
