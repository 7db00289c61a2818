"""Peak VRAM as the driver reports it, peak RAM and idle CPU, for V2-Lite through a full context.

python -m benchmarks.memory [VRAM ...]

Nothing else may use the GPU meanwhile.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import localmla
from localmla.sizes import MIB, show_memory

IDLE_S = 3


def fill_the_context(folder: str, vram: str) -> None:
    """In a process of its own."""
    from localmla.engine.request import Request

    with localmla.load(folder, vram=vram) as model:
        engine = model._engine
        prompt = random.choices(range(30000), k=engine.plan.context - 32)
        list(engine.events(engine.submit(Request(prompt, 32))))
        time.sleep(0.2)
        start_s = time.process_time()
        time.sleep(IDLE_S)
        idle = (time.process_time() - start_s) / IDLE_S
    print(json.dumps([engine.plan.context, engine.plan.vram_bytes, engine.plan.ram_bytes, idle]))


def measure(folder: str, vram: str) -> str:
    query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits", "-lms", "50"]
    code = "import sys, benchmarks.memory as m; m.fill_the_context(*sys.argv[1:])"
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE) as driver:
        before_mib, ram = int(driver.stdout.readline()), 0
        child = psutil.Popen([sys.executable, "-c", code, folder, vram], stdout=subprocess.PIPE)
        while child.poll() is None:
            ram = max(ram, child.memory_info().rss)
            time.sleep(0.05)
        driver.terminate()
        used = (max(map(int, driver.stdout.read().split())) - before_mib) * MIB
    context, planned_vram, planned_ram, idle = json.loads(child.stdout.read())
    sizes = " | ".join(map(show_memory, (planned_vram, used, planned_ram, ram)))
    return f"| {vram} | {context} | {sizes} | {idle:.1%} |"


def main() -> None:
    from benchmarks.startup import write_v2_lite  # transformers would count as the model's RAM

    with tempfile.TemporaryDirectory() as folder:
        write_v2_lite(Path(folder))
        print("| --vram | Context | VRAM: plan, peak | RAM: plan, peak | Idle, of a core |")
        for vram in sys.argv[1:] or ("4GiB", "8GiB", "12GiB"):
            print(measure(folder, vram), flush=True)


if __name__ == "__main__":
    main()
