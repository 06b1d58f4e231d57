"""The benchmarks send these prompts to real chat models."""
# ruff: noqa: E501

TOPICS = ("gravity", "a black hole", "photosynthesis", "a hash table", "the Roman Empire")
_FORMS = (
    "What is {}?",
    "Explain {} to a child.",
    "Write a short poem about {}.",
    "List three facts about {}.",
)
OPEN_ENDED = [form.format(topic) for form in _FORMS for topic in TOPICS]

# Each answer should repeat most of its prompt.
QUOTING = [
    """Rename the variable `total` to `subtotal` in this code. Reply with the whole code.

```python
def invoice(items, tax_rate, discount=0):
    total = 0
    for item in items:
        if item.quantity <= 0:
            raise ValueError("quantity must be positive")
        total += item.price * item.quantity
    if discount:
        total = total * (1 - discount)
    tax = round(total * tax_rate, 2)
    return {"net": total, "tax": tax, "gross": total + tax}
```""",
    """Fix the spelling mistakes in this text. Reply with the corrected text.

The libary will be closed on Monday while the roof is repared. Books that are due that day may be \
returned on Tuesday without a fine. The reading group, wich usually meets in the main hall, will \
gather in the cafe across the street. We are sorry for the trouble, and we thank you for your \
patiense while the work goes on.""",
    """Add a docstring to this function. Reply with the whole function.

```python
def merge(left, right):
    result = []
    i = j = 0
    while i < len(left) and j < len(right):
        if left[i] <= right[j]:
            result.append(left[i])
            i += 1
        else:
            result.append(right[j])
            j += 1
    return result + left[i:] + right[j:]
```""",
    """Correct the grammar of this paragraph. Reply with the corrected paragraph.

Our team have finished the first part of the migration last week. All customer records is now stored \
in the new database, and the old servers will be switched off at the end of the month. If you notices \
any missing data, please open a ticket and include the account number, the date, and a short \
description of what you expected to see.""",
    """Change the port to 9090 in this configuration. Reply with the whole file.

```json
{
  "name": "inventory-service",
  "host": "localhost",
  "port": 8080,
  "database": {"driver": "postgres", "pool_size": 10, "timeout_seconds": 30},
  "logging": {"level": "info", "format": "json"},
  "features": ["search", "export", "audit"]
}
```""",
    """Replace "Tuesday" with "Friday" in this message. Reply with the whole message.

Hello everyone, the quarterly review has been moved to Tuesday at ten in the morning. Please send \
your slides to the office by noon on the day before, and keep them to five pages. Lunch will be served \
afterwards on the second floor. If you cannot come on Tuesday, let us know and we will send a recording.""",
    """Replace `var` with `let` in this code. Reply with the whole code.

```javascript
function countWords(text) {
  var counts = {};
  var words = text.toLowerCase().split(" ");
  for (var i = 0; i < words.length; i++) {
    var word = words[i];
    if (counts[word] === undefined) {
      counts[word] = 0;
    }
    counts[word] += 1;
  }
  return counts;
}
```""",
    """Fix the bug in this function, which should return the largest value. Reply with the whole function.

```python
def largest(values):
    if not values:
        raise ValueError("the list is empty")
    best = values[0]
    for value in values[1:]:
        if value < best:
            best = value
    return best
```""",
]
