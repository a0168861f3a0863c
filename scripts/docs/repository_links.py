"""A MkDocs hook that keeps links out of docs/ working in the site, by giving each linked file a page.

The pages link to the changelog and to source files by relative paths, so that they read well on a git host too.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
FOLDER = "repository/"  # In the site.
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
FOR_A_CLONE = re.compile(r"<!-- clone -->.*?<!-- end -->", re.DOTALL)  # Text that is not true of the site.
AS_THEY_ARE = (".md", ".png", ".svg")


def _target(page: str, link: str) -> str:
    """The path in the repository that a link on a page of the site names."""
    source = page.removeprefix(FOLDER) if page.startswith(FOLDER) else f"docs/{page}"
    return posixpath.normpath(posixpath.join(posixpath.dirname(source), link))


def _in_site(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return FOLDER + path + ("" if path.endswith(AS_THEY_ARE) else ".md")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = list(files.documentation_pages())
    for page in pages:
        for link in LINK.findall(page.content_string):
            path = _target(page.src_uri, link)
            if _in_site(path) in files.src_uris or not (ROOT / path).is_file():
                continue  # MkDocs reports a link to a missing file.
            content = (ROOT / path).read_bytes()
            if not path.endswith(AS_THEY_ARE):
                content = f"# `{path}`\n\n````{Path(path).suffix[1:]}\n{content.decode()}````\n".encode()
            file = File.generated(config, _in_site(path), content=content, inclusion=InclusionLevel.NOT_IN_NAV)
            files.append(file)
            if path.endswith(".md"):
                pages.append(file)
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    def moved(link: re.Match[str]) -> str:
        path = _in_site(_target(page.file.src_uri, link[0]))
        return posixpath.relpath(path, posixpath.dirname(page.file.src_uri)) if path in files.src_uris else link[0]

    return LINK.sub(moved, FOR_A_CLONE.sub("", markdown))
