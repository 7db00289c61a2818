"""Two prompts, each with a limit on its reply: one that drafts suit, and one that they do not."""

FILE = '''\
import csv
import sys
from collections import defaultdict
from datetime import date


class Ledger:
    """Money that has come in and gone out."""

    def __init__(self, owner):
        self.owner = owner
        self.entries = []

    def add(self, day, amount, label):
        if amount == 0:
            raise ValueError("an entry needs an amount")
        self.entries.append((day, amount, label))

    def balance(self, until=None):
        total = 0
        for day, amount, _ in self.entries:
            if until is None or day <= until:
                total += amount
        return total

    def by_label(self):
        sums = defaultdict(int)
        for _, amount, label in self.entries:
            sums[label] += amount
        return dict(sums)

    def largest(self, count=3):
        ranked = sorted(self.entries, key=lambda entry: -abs(entry[1]))
        return ranked[:count]


def read(path, owner):
    book = Ledger(owner)
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            day = date.fromisoformat(row["day"])
            book.add(day, int(row["cents"]), row["label"])
    return book


def report(book):
    print(f"Account of {book.owner}")
    for label, cents in sorted(book.by_label().items()):
        print(f"  {label:20} {cents / 100:10.2f}")
    print(f"Balance: {book.balance() / 100:.2f}")


def main():
    if len(sys.argv) != 3:
        sys.exit("usage: money FILE OWNER")
    report(read(sys.argv[1], sys.argv[2]))


if __name__ == "__main__":
    main()
'''
TASKS = {
    "repeating a file": (
        "Repeat this file exactly, but rename the class Ledger to Account. Reply with the whole "
        f"file and nothing else.\n\n```python\n{FILE}```",
        700,
    ),
    "prose": ("Write a long story about a lighthouse keeper who finds a message in a bottle.", 400),
}
