# Model-written prompts for speculation_speed.py. They were fixed before any setting was tuned on them.
edit:
  - |
    Rename the variable `total` to `subtotal` throughout this code.

    ```python
    def invoice(items, discount=0.0, tax_rate=0.2):
        total = 0
        for item in items:
            if item.quantity < 0:
                raise ValueError(f"negative quantity for {item.name}")
            total += item.price * item.quantity
        if discount:
            total -= total * discount
        shipping = 0 if total > 50 else 4.99
        tax = round(total * tax_rate, 2)
        return {"net": total, "shipping": shipping, "tax": tax, "due": total + shipping + tax}
    ```
  - |
    Rewrite this JavaScript with `const` and `let` in place of `var`. Change nothing else.

    ```js
    function groupBy(records, field) {
      var groups = {};
      for (var i = 0; i < records.length; i++) {
        var key = records[i][field];
        if (!groups[key]) {
          groups[key] = [];
        }
        groups[key].push(records[i]);
      }
      var names = Object.keys(groups).sort();
      return names.map(function (name) {
        return { name: name, count: groups[name].length, records: groups[name] };
      });
    }
    ```
  - |
    Add type hints to every method of this class.

    ```python
    class Inventory:
        def __init__(self):
            self.counts = {}

        def add(self, name, amount):
            self.counts[name] = self.counts.get(name, 0) + amount

        def remove(self, name, amount):
            if self.counts.get(name, 0) < amount:
                raise KeyError(f"not enough {name} in stock")
            self.counts[name] -= amount

        def low_stock(self, threshold):
            return sorted(name for name, count in self.counts.items() if count < threshold)
    ```
  - |
    In this C function, rename `n` to `length` and `a` to `values`.

    ```c
    int binary_search(const int *a, int n, int target) {
        int low = 0;
        int high = n - 1;
        while (low <= high) {
            int middle = low + (high - low) / 2;
            if (a[middle] == target) {
                return middle;
            } else if (a[middle] < target) {
                low = middle + 1;
            } else {
                high = middle - 1;
            }
        }
        return -1;
    }
    ```
  - |
    Replace each `print` in this code with `logger.info`.

    ```python
    def sync(source, target):
        print(f"Syncing {source} to {target}")
        copied = 0
        for path in sorted(source.rglob("*")):
            destination = target / path.relative_to(source)
            if path.is_dir():
                destination.mkdir(parents=True, exist_ok=True)
            elif not destination.exists():
                print(f"Copying {path.name}")
                shutil.copy2(path, destination)
                copied += 1
        print(f"Copied {copied} files")
        return copied
    ```
chat:
  - How do vaccines train the immune system?
  - I have a job interview next week and I'm nervous. How should I prepare?
  - What are the pros and cons of renting a home rather than buying one?
  - Plan a weekend in Lisbon for someone who likes food and history.
  - Why did the Western Roman Empire fall?
code:
  - Write a Python function that merges two sorted lists, with a docstring and an example.
  - Write a Python class for a bank account with deposit, withdraw and transfer methods.
  - Write a JavaScript function that fetches JSON from a URL and retries three times on failure.
  - Write a C program that reads a text file and counts its lines, words and characters.
  - Write a Python script that reads a CSV file of sales and prints the total for each month.
prose:
  - Write the opening of a story about a lighthouse keeper who receives an unexpected letter.
  - Describe a busy street market at dusk, in a long paragraph.
  - Write a reflective essay on learning to play an instrument as an adult.
  - Write a letter from an explorer to her brother about her first month in the mountains.
  - Tell a fable about a fox and a heron who must share a pond.
