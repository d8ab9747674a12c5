//! How recent a list has to be. kube's watcher cannot ask for either of these.

use anyhow::Result;
use hyper::Uri;

/// kube asks for a streamed list of any age. From a server that lags, that would undo changes that
/// the tables already have.
pub(super) fn most_recent(uri: &Uri) -> Result<Uri> {
    let Some(query) = uri.query().filter(|it| it.contains("sendInitialEvents=true")) else {
        return Ok(uri.clone());
    };
    let pairs: Vec<_> = query.split('&').filter(|it| *it != "resourceVersion=0").collect();
    Ok(format!("{}?{}", uri.path(), pairs.join("&")).parse()?)
}

/// Lets a server take the pages of a list from its cache, and not from etcd. With the usual version
/// for that, which is 0, it would send them all as one.
pub(super) fn of_any_age(first_page: &Uri) -> Result<Uri> {
    Ok(format!("{first_page}&resourceVersion=1&resourceVersionMatch=NotOlderThan").parse()?)
}
