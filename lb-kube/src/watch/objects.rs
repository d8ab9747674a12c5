//! Keeps the watch of one kind of object going, through any failure of the API server, and as gently as client-go.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::StreamExt;
use hyper::StatusCode;
use kube::{
    Api, Resource,
    core::Status,
    runtime::watcher::{self, DefaultBackoff, Event, watcher},
};
use lb_core::cluster::Change;
use log::{debug, info, warn};
use tokio::time::timeout;

use crate::{
    Servers, describe,
    objects::{Kind, Object},
};

/// Each watch lasts for a time of its own, so that no two agents renew theirs together for long.
pub(super) const WATCH_SECONDS: std::ops::Range<u32> = 300..600;
/// A proxy in front of the server may stream a list, and never say that it has ended.
const STREAM_PATIENCE: Duration = Duration::from_secs(30);

/// How a list is asked for. A stream costs the server least, and pages are compressed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Listing {
    Streamed,
    Paged,
}

fn status(error: &watcher::Error) -> Option<&Status> {
    match error {
        watcher::Error::WatchError(status)
        | watcher::Error::WatchStartFailed(kube::Error::Api(status)) => Some(status),
        _ => None,
    }
}

/// The HTTP status of a list or a watch that the server has refused.
pub(super) fn code(error: &watcher::Error) -> Option<u16> {
    match error {
        watcher::Error::InitialListFailed(kube::Error::Api(status)) => Some(status.code),
        other => status(other).map(|it| it.code),
    }
}

/// What an event of a watch comes to.
pub fn change<T>(event: Event<Object<T>>) -> Change<T> {
    match event {
        Event::Init => Change::ListBegins,
        Event::InitDone => Change::ListEnds,
        Event::Apply(object) | Event::InitApply(object) => Change::Set(object.name, object.model),
        Event::Delete(object) => Change::Set(object.name, None),
    }
}

fn is_expired_page(error: &watcher::Error) -> bool {
    matches!(error, watcher::Error::InitialListFailed(kube::Error::Api(it)) if it.code == StatusCode::GONE)
}

pub(super) async fn watch<T: Kind>(
    servers: &Arc<Servers>,
    place: usize,
    config: &watcher::Config,
    report: impl Fn(Change<T>),
) {
    let plural = Object::<T>::plural(&());
    let (mut delays, mut has_failed, mut listing) =
        (DefaultBackoff::default(), false, Listing::Streamed);
    let mut has_expired = false;
    loop {
        let config = config.clone().timeout(fastrand::u32(WATCH_SECONDS));
        let config = if listing == Listing::Streamed { config.streaming_lists() } else { config };
        let mut events = pin!(watcher(Api::<Object<T>>::all(servers.client(place)), config));
        let (mut is_listing, mut patience) = (true, Duration::MAX);
        servers.set_listing(place, true);
        listing = loop {
            let Ok(Some(event)) = timeout(patience, events.next()).await else {
                break Listing::Paged;
            };
            let error = match event {
                Ok(event) => {
                    let change = change(event);
                    if !matches!(change, Change::Set(..)) {
                        is_listing = matches!(change, Change::ListBegins);
                        servers.set_listing(place, is_listing);
                        let is_streaming = is_listing && listing == Listing::Streamed;
                        patience = if is_streaming { STREAM_PATIENCE } else { Duration::MAX };
                    }
                    if !is_listing && std::mem::take(&mut has_failed) {
                        info!("watching {plural} again");
                    }
                    report(change);
                    continue;
                }
                Err(error) => error,
            };
            patience = Duration::MAX;
            // etcd may have compacted the version of a cached list. One that it serves will do.
            if is_expired_page(&error) && !std::mem::replace(&mut has_expired, true) {
                debug!("the list of {plural} begins again: {}", describe(error));
                continue;
            }
            let code = status(&error).and_then(|it| StatusCode::from_u16(it.code).ok());
            let asked =
                status(&error).and_then(|it| it.details.as_ref()).map(|it| it.retry_after_seconds);
            let next = next_listing(&error, code, is_listing.then_some(listing));
            if next == Some(Listing::Paged) {
                debug!("the API server does not stream its list of {plural}: {}", describe(error));
                servers.back_off(place, Duration::ZERO).await;
                break Listing::Paged;
            }
            if let (watcher::Error::WatchError(_), Some(seconds @ 1..)) = (&error, asked) {
                servers.pause_current(Duration::from_secs(seconds.into()));
            }
            // It grows with each failure, and begins anew only after two minutes without one.
            let delay = delays.next().unwrap_or(STREAM_PATIENCE);
            warn!(
                "cannot watch {plural} on the API server, retrying in {delay:.1?}: {}",
                describe(error)
            );
            has_failed = true;
            servers.back_off(place, delay).await;
            if let Some(next) = next {
                break next;
            }
        };
    }
}

/// How to list again after an error, or None to go on from where the watch was. `failed` is the
/// list that was under way.
fn next_listing(
    error: &watcher::Error,
    code: Option<StatusCode>,
    failed: Option<Listing>,
) -> Option<Listing> {
    use StatusCode as Code;
    match (code, failed) {
        (Some(Code::TOO_MANY_REQUESTS | Code::UNAUTHORIZED | Code::FORBIDDEN), _) => None,
        (Some(Code::GONE), _) => Some(Listing::Streamed),
        (Some(_), Some(Listing::Streamed)) => Some(Listing::Paged),
        // The server has refused our place in its history, and would again.
        _ => matches!(error, watcher::Error::WatchError(_)).then_some(Listing::Streamed),
    }
}
