"""Find the direction of a text's tone with a probe, then steer along it, both ways. Writes tone.html."""

from pathlib import Path

from lingprobe import SamplePage, Steerer, probe

MODEL, TEXTS = "distilbert/distilgpt2", Path(__file__).with_name("tone.tsv")

direction = probe(MODEL, TEXTS).probes.direction(heads=16)
print(direction)

steerer, prompt = Steerer(MODEL), "About the meeting,"
samples = steerer.generate(prompt, length=20)
for strength in 1, -1:
    samples += steerer.generate(prompt, direction=direction, strength=strength, length=20, push=True)
for name, sample in zip(["plain", *reversed(direction.classes)], samples, strict=True):
    print(f"{name}:", repr(sample.prompt + sample.text))
SamplePage(samples).save("tone.html")
