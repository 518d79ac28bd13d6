"""How Griffe, which reads the source for the site, should see this package."""

import re

import griffe

DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class Site(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """Fence each doctest, since Markdown reads a bare `>>>` as three nested quotations."""
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_package(self, *, pkg, **_):
        """Griffe takes a function for the private module of the same name, as with `lazy`."""
        for name, member in list(pkg.members.items()):
            if member.is_alias and member.is_module and name in member.members:
                pkg.set_member(name, griffe.Alias(name, member.final_target[name]))
