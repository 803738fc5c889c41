"""Vectors with one array per component, which keeps worlds on the last axis."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number


class Vec2(struct.PyTreeNode):
    """A 2D vector whose components are arrays of equal shape.

    Scalars multiply on the right: `vector * 2`.
    """

    x: Array
    y: Array

    @staticmethod
    def from_angle(angle: Number) -> Vec2:
        """Return the unit vector at `angle` (rad), counterclockwise from the x axis."""
        return Vec2(jnp.cos(angle), jnp.sin(angle))

    def __add__(self, other: Vec2) -> Vec2:
        return Vec2(self.x + other.x, self.y + other.y)

    def __sub__(self, other: Vec2) -> Vec2:
        return Vec2(self.x - other.x, self.y - other.y)

    def __neg__(self) -> Vec2:
        return Vec2(-self.x, -self.y)

    def __mul__(self, scale: Number) -> Vec2:
        return Vec2(self.x * scale, self.y * scale)

    def dot(self, other: Vec2) -> Array:
        """Return the dot product with `other`."""
        return self.x * other.x + self.y * other.y

    def cross(self, other: Vec2) -> Array:
        """Return the z component of the cross product with `other`."""
        return self.x * other.y - self.y * other.x

    def rotate_left(self) -> Vec2:
        """Return this vector rotated 90 degrees counterclockwise."""
        return Vec2(-self.y, self.x)

    def seen_from(self, axis: Vec2) -> Vec2:
        """Transform this vector to a local frame.

        Args:
            axis: The unit x axis of the local frame.

        Returns:
            The components along `axis` and to its left.
        """
        return Vec2(axis.dot(self), axis.cross(self))

    def rotate_by(self, axis: Vec2) -> Vec2:
        """Rotate this vector by the angle of the unit vector `axis`; the inverse of `seen_from`."""
        return axis * self.x + axis.rotate_left() * self.y

    def normalize(self) -> Vec2:
        """Return the unit vector in this direction, or zero for the zero vector."""
        return self * safe_rsqrt(self.dot(self))

    def length(self) -> Array:
        """Return the norm, with a zero derivative at the origin. Use it for metrics, not forces."""
        return self.dot(self) * safe_rsqrt(self.dot(self))

    def angle(self) -> Array:
        """Return the angle (rad) from the x axis, in [-pi, pi]."""
        return jnp.arctan2(self.y, self.x)


class Vec3(struct.PyTreeNode):
    """A 3D vector whose components are arrays of equal shape.

    Scalars multiply on the right: `vector * 2`.
    """

    x: Array
    y: Array
    z: Array

    @staticmethod
    def zeros_like(reference: Array) -> Vec3:
        """Return a zero vector whose components have the shape and dtype of `reference`."""
        zero = jnp.zeros_like(reference)
        return Vec3(zero, zero, zero)

    @property
    def xy(self) -> Vec2:
        """The projection on the xy plane."""
        return Vec2(self.x, self.y)

    def __add__(self, other: Vec3) -> Vec3:
        return Vec3(self.x + other.x, self.y + other.y, self.z + other.z)

    def __sub__(self, other: Vec3) -> Vec3:
        return Vec3(self.x - other.x, self.y - other.y, self.z - other.z)

    def __mul__(self, scale: Number) -> Vec3:
        return Vec3(self.x * scale, self.y * scale, self.z * scale)

    def dot(self, other: Vec3) -> Array:
        """Return the dot product with `other`."""
        return self.x * other.x + self.y * other.y + self.z * other.z

    def cross(self, other: Vec3) -> Vec3:
        """Return the cross product with `other`."""
        return Vec3(
            self.y * other.z - self.z * other.y,
            self.z * other.x - self.x * other.z,
            self.x * other.y - self.y * other.x,
        )

    def multiply_elementwise(self, diagonal: Vec3) -> Vec3:
        """Return the product with the diagonal matrix whose entries are `diagonal`."""
        return Vec3(self.x * diagonal.x, self.y * diagonal.y, self.z * diagonal.z)

    def normalize(self) -> Vec3:
        """Return the unit vector in this direction, or zero for the zero vector."""
        return self * safe_rsqrt(self.dot(self))


def safe_rsqrt(length_squared: Array) -> Array:
    """Return `1 / sqrt(length_squared)`, with a finite value and derivative at zero."""
    return jax.lax.rsqrt(jnp.maximum(length_squared, 1e-12))
