"""A generation loop like run_pplm.py's. Its own `perturb_past` is deleted, and one import takes its place."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from lingprobe import perturb_past

NAME, GM_SCALE = "distilbert/distilgpt2", 0.99
model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
words = [tokenizer.encode(f" {word}")[0] for word in ("planet", "galaxy", "orbit", "moon", "universe", "star")]
bag = torch.nn.functional.one_hot(torch.tensor(words), model.config.vocab_size).float()
tokens, norms = torch.tensor([tokenizer.encode("<|endoftext|>In summary,")]), None

with torch.no_grad():
    past = DynamicCache()
    model(tokens[:, :-1], past)
    for _step in range(11):
        last, plain = tokens[:, -1:], model(tokens).logits
        past, _hidden, norms, _losses = perturb_past(
            past,
            model,
            last,
            unpert_logits=plain,
            grad_norms=norms,
            stepsize=0.1,
            one_hot_bows_vectors=[bag],
            loss_type=1,
            window_length=5,
        )
        steered = model(last, past).logits  # which also adds `last` to the cache
        fused = GM_SCALE * steered[:, -1] + (1 - GM_SCALE) * plain[:, -1]
        tokens = torch.cat([tokens, fused.argmax(1, keepdim=True)], dim=1)

print(tokenizer.decode(tokens[0, 1:]))
