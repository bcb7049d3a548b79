"""A faulty channel is one explanation of odd readings, and a real event is another.

Each module gives the probability of one kind of fault beside its rival, from the readings alone:

| Fault | Evidence | Its rival |
|---|---|---|
| `stuck` | The reading repeats | The state is at rest, or beyond the sensor's range |
| `noisy` | It has gained white noise | The state has become livelier |
| `shifted` | Other channels disagree | The state moved in a way that only this channel shows |
| `offsets` | A known state disagrees | A glitch, or a mistyped state |

`diagnosis` turns them into two views of the rows, one that believes the readings and one that doubts them.
`filters/explanations.py` filters both, and mixes the posteriors by Bayes' rule.
"""
