"""Fits the source's conventions to the generated reference."""

import re

import griffe

DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
REMARK = re.compile(r"  # (?!pyright|noqa)(.+)$")
# Fields of these types hold a result's workings.
INTERNAL = re.compile(
    r"\b(_\w+|About|Ending|Law|Layout|Members|Outcome|Recipe|Steps|Strata|Task|Uncertainty)\b"
)


class Conventions(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        """Fence the doctests, which Markdown would read as quotations."""
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: object) -> None:
        """Describe a field by the comment that ends its line."""
        if not attr.docstring and attr.lines and (found := REMARK.search(attr.lines[-1])):
            attr.docstring = griffe.Docstring(found[1], parent=attr)
        if str(attr.value).startswith("eqx.field"):
            attr.value = None

    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        for name, member in list(cls.members.items()):
            if isinstance(member, griffe.Attribute) and INTERNAL.search(str(member.annotation)):
                del cls.members[name]

    def on_module_members(self, *, mod: griffe.Module, **_: object) -> None:
        """Describe a self-starting curve by the docstring of its formula."""
        for name, member in mod.members.items():
            if isinstance(member, griffe.Attribute) and str(member.value).startswith("GridCurve("):
                member.docstring, member.value = mod[f"_{name}"].docstring, None
