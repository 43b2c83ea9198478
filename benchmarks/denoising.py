"""SURE for an image of a million pixels, against the cost of denoising it once."""

import resource

import jax
import jax.numpy as jnp

import sokolstat as ss
from benchmarks.timing import side_by_side

KEY = jax.random.key(0)
LAYERS = [
    jax.random.normal(key, (3, 3, *channels)) / (9 * channels[0]) ** 0.5
    for key, channels in zip(jax.random.split(KEY, 3), [(1, 16), (16, 16), (16, 1)], strict=True)
]


def haar(y):
    """Soft thresholding of the details of one Haar transform."""
    blocks = y.reshape(500, 2, 500, 2)
    means = blocks.mean(axis=(1, 3), keepdims=True)
    return (blocks - jnp.clip(blocks - means, -1, 1)).reshape(y.shape)


def smooth(y):
    return sum(jnp.roll(y, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) / 9


def network(y):
    x = y[None, :, :, None]
    for k, kernel in enumerate(LAYERS):
        x = jax.nn.relu(x) if k else x
        x = jax.lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
        )
    return y - x[0, :, :, 0]


if __name__ == "__main__":
    image = jax.random.normal(KEY, (1000, 1000))
    for denoiser in smooth, haar, network:
        calls = {
            "once": lambda f=jax.jit(denoiser): f(image),  # noqa: B008
            "sure": lambda f=denoiser: ss.sure(f, image, 1.0, continuous=True, key=KEY),
        }
        first, later = side_by_side(calls, 3)
        found, peak = calls["sure"](), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"{denoiser.__name__}: {later['sure'] * 1e3:.1f} ms, "
            f"{later['sure'] / later['once']:.1f} evaluations, "
            f"first {first['sure']:.1f} s, df {found.df:.0f} +- {found.df_se:.0f}, "
            f"peak so far {peak:.2f} GiB"
        )
