"""PyTorch3D's batch of point clouds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rastergrad.compat.pytorch3d.transforms import Device, as_floats
from rastergrad.ops import checks
from rastergrad.ops.portable.chunks import expand_runs
from rastergrad.ops.runtime.upload import upload

Batch = Tensor | Sequence[Tensor]  # padded [N, P, C], or N of [P_n, C]


def _for_field(method: Callable[[Any, str], Any], name: str) -> Callable[[Any], Any]:
    """As `functools.partialmethod`, which `torch.compile` cannot trace."""
    return lambda self: method(self, name)


class Pointclouds:
    """N clouds, to be read as a list, padded with zeros to [N, P, C], or packed to [ΣP, C].

    Nothing is cached, so an instance stays right while an optimizer changes its tensors.
    """

    def __init__(
        self, points: Batch, normals: Batch | None = None, features: Batch | None = None
    ) -> None:
        if isinstance(points, Tensor):
            checks.floating("Pointclouds", "points", points, ("N", "P", 3))
            self._counts = [points.shape[1]] * len(points)
        else:
            self._counts = [len(cloud) for cloud in points]
        self._fields: dict[str, Batch] = {}
        for name, batch in {"points": points, "normals": normals, "features": features}.items():
            if batch is not None:
                self._set(name, batch)

    def _set(self, name: str, batch: Batch) -> None:
        width = "C" if name == "features" else 3
        if isinstance(batch, Tensor):
            checks.floating("Pointclouds", name, batch, (len(self), self._most, width))
        elif len(batch) != len(self):
            raise ValueError(f"Pointclouds: {name} must have {len(self)} clouds, got {len(batch)}")
        else:
            for cloud, count in zip(batch, self._counts, strict=True):
                checks.floating("Pointclouds", name, cloud, (count, width))
        self._fields[name] = batch

    @property
    def _most(self) -> int:
        return max(self._counts, default=0)

    @property
    def equisized(self) -> bool:
        return len(set(self._counts)) == 1

    @property
    def valid(self) -> Tensor:
        """[N] bool: which clouds have any points."""
        return self.num_points_per_cloud() > 0

    @property
    def device(self) -> torch.device:
        return self._fields["points"][0].device if len(self) else torch.device("cpu")

    def _list(self, name: str) -> Any:
        if name not in self._fields:
            return None
        return [c[:count] for c, count in zip(self._fields[name], self._counts, strict=True)]

    def _padded(self, name: str) -> Any:
        batch = self._fields.get(name)
        if batch is None or isinstance(batch, Tensor):
            return batch
        return pad_sequence(list(batch), batch_first=True) if batch else torch.zeros(0, 0, 3)

    def _packed(self, name: str) -> Any:
        if name not in self._fields:
            return None
        if self.equisized or not len(self):
            return self._padded(name).flatten(0, 1)
        return torch.cat(self._list(name))

    points_list = _for_field(_list, "points")
    points_padded = _for_field(_padded, "points")
    points_packed = _for_field(_packed, "points")
    normals_list = _for_field(_list, "normals")
    normals_padded = _for_field(_padded, "normals")
    normals_packed = _for_field(_packed, "normals")
    features_list = _for_field(_list, "features")
    features_padded = _for_field(_padded, "features")
    features_packed = _for_field(_packed, "features")

    def __len__(self) -> int:
        return len(self._counts)

    def isempty(self) -> bool:
        return self._most == 0

    def num_points_per_cloud(self) -> Tensor:
        return upload(torch.tensor(self._counts, dtype=torch.int64), self.device)

    def cloud_to_packed_first_idx(self) -> Tensor:
        counts = self.num_points_per_cloud()
        return counts.cumsum(0) - counts

    def packed_to_cloud_idx(self) -> Tensor:
        return expand_runs(self.num_points_per_cloud(), sum(self._counts))[0]

    def padded_to_packed_idx(self) -> Tensor:
        cloud, place = expand_runs(self.num_points_per_cloud(), sum(self._counts))
        return cloud * self._most + place

    def get_cloud(self, index: int) -> tuple[Tensor | None, ...]:
        lists = self.points_list(), self.normals_list(), self.features_list()
        return tuple(None if clouds is None else clouds[index] for clouds in lists)

    def get_bounding_boxes(self) -> Tensor:  # [N, 3, 2]
        return torch.stack([torch.stack(cloud.aminmax(dim=0), 1) for cloud in self.points_list()])

    def __getitem__(self, index: int | slice | list[int] | Tensor) -> "Pointclouds":
        index = index.cpu() if isinstance(index, Tensor) else index
        chosen = torch.arange(len(self))[index].reshape(-1).tolist()
        lists = {name: self._list(name) for name in self._fields}
        return Pointclouds(**{name: [all[i] for i in chosen] for name, all in lists.items()})

    def extend(self, N: int) -> "Pointclouds":
        """Each cloud N times over. The copies share their memory."""
        if not isinstance(N, int) or N < 1:
            raise ValueError(f"Pointclouds.extend: N must be a positive integer, got {N!r}")
        if len(self) == 1:
            return Pointclouds(**{n: self._padded(n).expand(N, -1, -1) for n in self._fields})
        return self[[cloud for cloud in range(len(self)) for _ in range(N)]]

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> "Pointclouds":
        other = Pointclouds([])
        other._counts = self._counts
        for name, batch in self._fields.items():
            is_padded = isinstance(batch, Tensor)
            other._fields[name] = function(batch) if is_padded else list(map(function, batch))  # type: ignore[arg-type]
        return other

    def clone(self) -> "Pointclouds":
        return self._mapped(torch.clone)

    def detach(self) -> "Pointclouds":
        return self._mapped(torch.detach)

    def to(self, device: Device, copy: bool = False) -> "Pointclouds":
        return self._mapped(lambda tensor: tensor.to(device, copy=copy))

    def cpu(self) -> "Pointclouds":
        return self.to("cpu")

    def cuda(self) -> "Pointclouds":
        return self.to("cuda")

    def update_padded(
        self,
        new_points_padded: Tensor,
        new_normals_padded: Tensor | None = None,
        new_features_padded: Tensor | None = None,
    ) -> "Pointclouds":
        other = self._mapped(lambda tensor: tensor)
        new = new_points_padded, new_normals_padded, new_features_padded
        for name, batch in zip(("points", "normals", "features"), new, strict=True):
            if batch is not None:
                other._set(name, batch)
        return other

    def offset_(self, offsets_packed: Tensor) -> "Pointclouds":
        points = self.points_packed()
        checks.shape("Pointclouds.offset", "offsets_packed", offsets_packed, points.shape, (3,))
        self._set("points", (points + offsets_packed).split(self._counts))
        return self

    def scale_(self, scale: float | Tensor) -> "Pointclouds":
        factors = as_floats(scale, self.device).expand(len(self))
        self._set("points", [c * f for c, f in zip(self.points_list(), factors, strict=True)])
        return self

    def offset(self, offsets_packed: Tensor) -> "Pointclouds":
        return self.clone().offset_(offsets_packed)

    def scale(self, scale: float | Tensor) -> "Pointclouds":
        return self.clone().scale_(scale)
