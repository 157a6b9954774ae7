"""Generated scenes: faint objects, some in deep shadow, where 8 bits leave them only a few levels."""

import numpy as np

HEIGHT, WIDTH = 128, 160
CLASSES = ("ground", "disc", "crate", "pole", "road")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TINTS = np.array([[1, 1, 1], [1.14, 0.95, 0.92], [0.92, 1.12, 0.94], [1.25, 1.25, 1.2], [0.9, 0.93, 1.1]])


def scene(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """An RGB image and its mask."""
    random = np.random.default_rng(seed)
    y, x = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)

    def frame() -> tuple[np.ndarray, np.ndarray]:
        """Coordinates along and across a random line."""
        angle, dx, dy = random.uniform(0, np.pi), x - random.uniform(0, WIDTH), y - random.uniform(0, HEIGHT)
        return dx * np.cos(angle) + dy * np.sin(angle), dy * np.cos(angle) - dx * np.sin(angle)

    mask = np.where(np.abs(frame()[1]) < random.uniform(8, 20), CLASSES.index("road"), 0).astype(np.uint8)
    for label in random.permutation([1, 1, 2, 2, 3, 3]):
        (along, across), size = frame(), random.uniform(9, 22)
        shapes = {
            "disc": np.hypot(along, across) < size,
            "crate": (np.abs(along) < size) & (np.abs(across) < 0.7 * size),
            "pole": (np.abs(along) < 2.5 * size) & (np.abs(across) < 3),
        }
        mask[shapes[CLASSES[label]]] = label

    ground = random.uniform(150, 190) * random.uniform(0.98, 1.02, 3)
    texture = 1 + 0.05 * np.sin(frame()[0] / random.uniform(2, 9))
    darkest = random.uniform(0.05, 0.15)
    light = darkest ** (1 / (1 + np.exp(np.clip(frame()[1] / 6, -30, 30))))
    image = ground * TINTS[mask] * (texture * light)[..., None] + random.normal(0, 0.4, (HEIGHT, WIDTH, 3))
    return np.rint(image).clip(0, 255).astype(np.uint8), mask
