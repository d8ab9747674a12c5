//! Reads the objects from what people have saved: YAML or JSON, in lists or one after another.

use std::{
    fs::File,
    io::stdin,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use lb_core::text::printable;
use lb_kube::file;
use serde_json::Value;

use super::{
    lines::{self, Keys, Repeat, Step},
    snapshot::{Fault, ObjectKind, Snapshot},
};

pub const EXPORT: &str = "kubectl get services,endpointslices,nodes -A -o json";
const MAX_MEBIBYTES: u64 = 64;

/// Objects that name no namespace get `namespace`.
pub fn read(paths: &[PathBuf], namespace: &str, into: &mut Snapshot) -> Result<()> {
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
    let mut add = |document: &Value| add(document, None, namespace, into);
    let failed = |line: usize, fault: Fault| anyhow!("line {line}: {}", printable(&fault.cause));
    let mut json_error = None;
    if text.trim_start().starts_with(['{', '[']) {
        let (mut stream, mut start) = (serde_json::Deserializer::from_str(text).into_iter(), 0);
        loop {
            match stream.next() {
                None => return Ok(()),
                Some(Ok(document)) => add(&document).map_err(|fault| {
                    let before = text[..start].matches('\n').count();
                    failed(
                        before + lines::find(&text[start..stream.byte_offset()], 0, &fault.path),
                        fault,
                    )
                })?,
                // YAML can begin like JSON.
                Some(Err(error)) => break json_error = Some(error),
            }
            start = stream.byte_offset();
        }
    }
    let documents: Vec<Value> = match (yaml(text), json_error) {
        (Ok(documents), _) => documents,
        (Err(_), Some(error)) if looks_like_json(text) => {
            let cause = error.to_string().replace("recursion limit exceeded", &lines::too_deep());
            bail!(
                "line {}: {}",
                error.line(),
                printable(cause.split(" at line ").next().unwrap_or(&cause))
            )
        }
        (Err(error), _) => return Err(error),
    };
    documents.iter().enumerate().try_for_each(|(index, document)| {
        add(document).map_err(|fault| failed(lines::find(text, index, &fault.path), fault))
    })
}

/// kubectl takes a key that comes twice. That is no matter in an object that is skipped, but in one
/// that is read it would hide a value.
fn yaml(text: &str) -> Result<Vec<Value>> {
    let strict = match lines::documents(text, Keys::Unique) {
        Ok(documents) => return Ok(documents),
        Err(error) => error,
    };
    let documents: Vec<Value> = lines::documents(text, Keys::Repeatable)?;
    for Repeat { document, path, key, line } in lines::repeats(text).map_err(|_| strict)? {
        let value = documents.get(document).unwrap_or(&Value::Null);
        ensure!(
            is_skipped(value, &path, &key),
            "line {line}: duplicate mapping key: {}",
            printable(&key)
        );
    }
    Ok(documents)
}

/// Whether `key`, at the end of `path`, is in an object of a kind that is not read.
fn is_skipped(value: &Value, path: &[Step], key: &str) -> bool {
    let kind =
        value["kind"].as_str().map(|it| it.trim_end_matches("List")).filter(|it| !it.is_empty());
    match (kind, path) {
        // Without the `---` between them, one object would hide another.
        (_, []) if key == "kind" => false,
        (Some(kind), _) => ObjectKind::of(kind, value).is_none(),
        (None, [Step::Key(next), rest @ ..]) => is_skipped(&value[next], rest, key),
        (None, [Step::Index(next), rest @ ..]) => is_skipped(&value[next], rest, key),
        (None, []) => false,
    }
}

/// Its first key is in double quotes.
fn looks_like_json(text: &str) -> bool {
    text.trim_start_matches(|it: char| it.is_whitespace() || "{[".contains(it)).starts_with('"')
}

/// Adds an object, or a list's. The items of a typed list such as `ServiceList` name no kind.
fn add(
    value: &Value,
    usual_kind: Option<&str>,
    namespace: &str,
    into: &mut Snapshot,
) -> Result<(), Fault> {
    let mut add_each = |items: &[Value], kind| {
        let mut items = items.iter().enumerate();
        items.try_for_each(|(index, item)| {
            add(item, kind, namespace, into).map_err(|it| it.under(Step::Index(index)))
        })
    };
    let refuse = |cause: &str| Err(Fault { path: Vec::new(), cause: cause.into() });
    let kind = value["kind"].as_str().or(usual_kind);
    match (value, &value["items"], kind) {
        (Value::Null, ..) => Ok(()),
        (Value::Array(items), ..) => add_each(items, usual_kind),
        // kubectl writes a list's kind after its items.
        (_, Value::Array(_), None) if value["apiVersion"].is_string() => {
            refuse("this list has no `kind`: is the file cut short?")
        }
        (_, Value::Array(items), _) if kind.is_none_or(|it| it.ends_with("List")) => {
            let kind = kind.and_then(|it| it.strip_suffix("List")).filter(|it| !it.is_empty());
            add_each(items, kind).map_err(|it| it.under(Step::Key("items".into())))
        }
        (_, Value::Null, Some("List")) => Ok(()),
        (_, _, Some("List")) => refuse("the items of this List are not a list"),
        (Value::Object(_), _, Some(kind)) => {
            ObjectKind::of(kind, value).map_or(Ok(()), |kind| into.add(kind, value, namespace))
        }
        (Value::Object(_), _, None) => refuse("this object has no `kind`"),
        _ => refuse(&format!("this is not a Kubernetes object (save them with `{EXPORT}`)")),
    }
}
