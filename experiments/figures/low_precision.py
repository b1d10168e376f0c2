"""Makes the tables of the races in INT8 and BF16."""

INT8 = "int8"
BF16 = "bf16"
RACED = {
    INT8: ["resnet50", "resnet18", "mobilenet_v2", "distilbert_128", "distilbert_384"],
    BF16: ["resnet50", "distilbert_128", "distilbert_384"],
}
