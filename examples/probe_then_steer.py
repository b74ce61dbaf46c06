"""Find the heads that carry a text's tone, then steer the tone through those heads alone. Writes tone.html."""

from pathlib import Path

from lingprobe import SamplePage, Steerer, best_heads, probe, train_head

MODEL, TEXTS = "distilbert/distilgpt2", Path(__file__).with_name("tone.tsv")

report = probe(MODEL, TEXTS)
print(report.best_heads("label").head(3).round(2).to_string(index=False))

head, steerer = train_head(MODEL, TEXTS), Steerer(MODEL)
prompt = "About the meeting,"
samples = steerer.generate(prompt, length=20)
samples += steerer.generate(prompt, None, head, "formal", length=20, steer_heads=best_heads(report, 24))
for sample in samples:
    print("steered:" if sample.steered else "plain:", repr(sample.prompt + sample.text))
SamplePage(samples).save("tone.html")
