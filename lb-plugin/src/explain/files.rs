//! Reads the objects from what people have saved: YAML or JSON, in lists or one after another.

use std::{
    fs::File,
    io::stdin,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use lb_core::text::printable;
use lb_kube::file;
use serde_json::Value;

use super::{
    document::{Fault, Node, Step},
    lines,
    snapshot::{ObjectKind, Snapshot},
    yaml,
};

pub(super) const EXPORT: &str = "kubectl get services,endpointslices,nodes -A -o json";
const MAX_MEBIBYTES: u64 = 64;
/// In one file. No cluster has so many of the kinds that are read.
const MOST_OBJECTS: usize = 200_000;

/// Objects that name no namespace get `namespace`.
pub(super) fn read(paths: &[PathBuf], namespace: &str, into: &mut Snapshot) -> Result<()> {
    let failed = |path: &Path| format!("cannot read {}", printable(&path.to_string_lossy()));
    for path in paths {
        if path == Path::new("-") {
            let text = file::read(stdin(), MAX_MEBIBYTES);
            text.and_then(|text| parse(&text, namespace, into))
                .context("cannot read standard input")?;
            continue;
        }
        for file in files_of(path).with_context(|| failed(path))? {
            let text = || file::read(File::open(&file)?, MAX_MEBIBYTES);
            text().and_then(|text| parse(&text, namespace, into)).with_context(|| failed(&file))?;
        }
    }
    Ok(())
}

/// A file itself, or what kubectl would take from a folder.
fn files_of(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = path.read_dir()?.map(|it| Ok(it?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| {
        file.is_file()
            && file.extension().is_some_and(|it| it == "yaml" || it == "yml" || it == "json")
    });
    files.sort();
    ensure!(!files.is_empty(), "the folder has no .yaml, .yml or .json file");
    Ok(files)
}

fn parse(text: &str, namespace: &str, into: &mut Snapshot) -> Result<()> {
    let failed = |line: u64, fault: Fault| anyhow!("line {line}: {}", printable(&fault.cause));
    let (mut objects, mut json_error) = (Objects { namespace, into, count: 0 }, None);
    if text.trim_start().starts_with(['{', '[']) {
        let (mut stream, mut start) = (serde_json::Deserializer::from_str(text).into_iter(), 0);
        loop {
            // The document is dropped before a fault's line is looked for.
            match stream.next().map(|read| read.map(|document| objects.add(&document, None))) {
                None => return Ok(()),
                Some(Ok(Ok(()))) => start = stream.byte_offset(),
                Some(Ok(Err(fault))) => {
                    let line = lines::find(&text[start..stream.byte_offset()], 0, &fault.path);
                    return Err(failed(text[..start].matches('\n').count() as u64 + line, fault));
                }
                Some(Err(error)) if error.is_data() => return Err(error.into()),
                // YAML can begin like JSON.
                Some(Err(error)) => break json_error = Some(error),
            }
        }
    }
    let documents: Vec<Node> = yaml::documents(text).map_err(|error| {
        json_error.filter(|_| looks_like_json(text)).map_or(error, anyhow::Error::from)
    })?;
    objects.count = 0;
    let outcome = documents.into_iter().enumerate().try_for_each(|(index, document)| {
        objects.add(&document, None).map_err(|fault| (index, fault))
    });
    outcome.map_err(|(index, fault)| failed(lines::find(text, index, &fault.path), fault))
}

/// Its first key is in double quotes.
fn looks_like_json(text: &str) -> bool {
    text.trim_start_matches(|it: char| it.is_whitespace() || "{[".contains(it)).starts_with('"')
}

/// Where the objects of one file go.
struct Objects<'a> {
    namespace: &'a str,
    into: &'a mut Snapshot,
    count: usize,
}

impl Objects<'_> {
    fn add_each(&mut self, items: &[Node], usual_kind: Option<&str>) -> Result<(), Fault> {
        items.iter().enumerate().try_for_each(|(index, item)| {
            self.add(item, usual_kind).map_err(|it| it.under(Step::Index(index)))
        })
    }

    /// Adds an object, or a list's. The items of a typed list such as `ServiceList` name no kind.
    fn add(&mut self, node: &Node, usual_kind: Option<&str>) -> Result<(), Fault> {
        let refuse = |cause: &str| Err(Fault::here(cause));
        let once = |key| node.all(key).nth(1).map_or(Ok(()), |_| Err(Fault::repeated(key)));
        // Without the `---` between them, one object would hide another.
        once("kind")?;
        let kind = node.text("kind").or(usual_kind);
        match (node, node.get("items"), kind) {
            (Node::Scalar(Value::Null), ..) => Ok(()),
            (Node::List(items), ..) => self.add_each(items, usual_kind),
            // kubectl writes a list's kind after its items.
            (_, Some(Node::List(_)), None) if node.text("apiVersion").is_some() => {
                refuse("this list has no `kind`: is the file cut short?")
            }
            (_, Some(Node::List(items)), _) if kind.is_none_or(|it| it.ends_with("List")) => {
                once("items")?;
                let kind = kind.and_then(|it| it.strip_suffix("List")).filter(|it| !it.is_empty());
                self.add_each(items, kind).map_err(|it| it.under(Step::Key("items".into())))
            }
            (_, None, Some("List")) => once("items"),
            (_, _, Some("List")) => refuse("the items of this List are not a list"),
            (Node::Mapping(_), _, Some(kind)) => self.add_object(node, kind),
            (Node::Mapping(_), _, None) => refuse("this object has no `kind`"),
            _ => refuse(&format!("this is not a Kubernetes object (save them with `{EXPORT}`)")),
        }
    }

    /// kubectl takes a key that comes twice, and that is no matter in an object that is skipped.
    fn add_object(&mut self, node: &Node, kind: &str) -> Result<(), Fault> {
        let name = node.get("metadata").and_then(|it| it.text("name"));
        let Some(kind) = ObjectKind::of(kind, node.text("apiVersion"), name) else { return Ok(()) };
        self.count += 1;
        if self.count > MOST_OBJECTS {
            let kinds = "Services, EndpointSlices and Nodes";
            return Err(Fault::here(format!("the file has more than {MOST_OBJECTS} {kinds}")));
        }
        self.into.add(kind, node.to_object()?, self.namespace)
    }
}
