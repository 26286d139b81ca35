"""Grounding DINO's architecture and processor, with random weights."""

import copy

import torch
import transformers

BASE = {  # the backbone of grounding-dino-base. The rest of it is transformers' default
    "backbone_config": {
        "model_type": "swin",
        "embed_dim": 128,
        "depths": [2, 2, 18, 2],
        "num_heads": [4, 8, 16, 32],
        "window_size": 12,
        "out_indices": [2, 3, 4],
    }
}
TINY = {
    "backbone_config": BASE["backbone_config"]
    | {"embed_dim": 8, "depths": [1] * 3, "num_heads": [1] * 3, "window_size": 2, "out_indices": [2, 3]},
    "text_config": {"model_type": "bert", "vocab_size": 1040, "num_hidden_layers": 1}
    | {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16},
    **dict.fromkeys(["d_model", "encoder_ffn_dim", "decoder_ffn_dim"], 32),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_feature_levels"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    "num_queries": 6,
}


def write_grounding_dino(folder, full=False):
    # The model finds the phrases by BERT's own ids of [CLS], [SEP] and the full stop.
    words = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 1012: "."}
    words |= dict(enumerate(["person", "sports", "ball"], start=1013))
    tokenizer = transformers.BertTokenizer({words.get(k, f"[unused{k}]"): k for k in range(1040)})
    size = {} if full else {"size": {"shortest_edge": 64, "longest_edge": 96}}
    images = transformers.GroundingDinoImageProcessor(**size)
    transformers.GroundingDinoProcessor(images, tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.GroundingDinoConfig(**copy.deepcopy(BASE if full else TINY))
    model = transformers.GroundingDinoForObjectDetection(config)
    model.model.decoder.layer_norm.weight.data.fill_(0.02 if full else 0.5)  # or the scores saturate
    model.save_pretrained(folder)
