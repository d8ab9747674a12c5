//! Judges each backend by what all nodes have seen of it. A node that keeps its traffic in its zone
//! has no peers to compare that zone's backends with.

use std::{collections::BTreeMap, net::SocketAddr};

use lb_core::health::{Ailment, Evidence, report::BackendStatus};

use super::problem::{Kind, Problem, State};
use crate::{fleet::Survey, output::percent};

/// A backend that no node avoids is slow only at so many times its peers' time, and so many seconds more.
const SLOW: f64 = 5.0;
const NOTICEABLE: f64 = 0.02;
/// It takes so many more where most of its peers are as slow, as the few others may be failing fast.
const GLARING: f64 = 0.25;
/// Without a peer, it takes so many seconds of silence and so many recent questions.
const HUNG: [f64; 2] = [5.0, 4.0];
const MOST_NAMED: usize = 3;

/// The nodes' reports of one backend, each with that node's zone.
#[derive(Default)]
pub(super) struct Seen<'a>(Vec<(Option<&'a str>, &'a BackendStatus)>);

/// By Service and port number, and then by address.
pub(super) type Ports<'a> = BTreeMap<(String, u16, bool), BTreeMap<SocketAddr, Seen<'a>>>;

pub(super) fn merge(survey: &Survey) -> Ports<'_> {
    let mut all = Ports::new();
    for (node, it) in
        survey.answers.iter().flat_map(|node| node.backends.iter().map(move |it| (node, it)))
    {
        let port =
            (format!("{}/{}", it.namespace, it.service), it.address.port(), it.address.is_ipv4());
        all.entry(port)
            .or_default()
            .entry(it.address)
            .or_default()
            .0
            .push((node.zone.as_deref(), it));
    }
    all
}

impl<'a> Seen<'a> {
    pub(super) fn zone(&self) -> Option<&'a str> {
        self.0.iter().find_map(|it| it.1.zone.as_deref())
    }

    fn evidence(&self, is_heard: impl Fn(Option<&str>) -> bool) -> Evidence {
        self.0
            .iter()
            .filter(|it| is_heard(it.0))
            .map(|it| it.1.evidence)
            .reduce(Evidence::and)
            .unwrap_or_default()
    }

    /// Whether it answers any node, or any outside its zone.
    pub(super) fn answers(&self, from_afar: bool) -> bool {
        self.0
            .iter()
            .any(|(zone, it)| it.is_answering && !(from_afar && *zone == it.zone.as_deref()))
    }

    /// A client that a policy denies gets no answer from a backend that answers others.
    pub(super) fn is_dark(&self) -> bool {
        let mut dark = self.0.iter().filter(|it| it.1.ailment == Some(Ailment::Dark));
        dark.any(|(zone, it)| !self.answers(*zone != it.zone.as_deref()))
    }

    pub(super) fn is_dark_from_afar(&self) -> bool {
        self.0
            .iter()
            .any(|(zone, it)| it.ailment == Some(Ailment::Dark) && *zone != it.zone.as_deref())
    }

    pub(super) fn is_avoided_as(&self, ailment: Ailment) -> bool {
        self.0.iter().any(|it| it.1.is_avoided && it.1.ailment == Some(ailment))
    }
}

fn time(seconds: f64) -> String {
    match seconds * 1e3 {
        1000.0.. => format!("{seconds:.1} s"),
        millis @ 1.0.. => format!("{millis:.0} ms"),
        millis => format!("{millis:.1} ms"),
    }
}

/// What is wrong with a backend whose fast peers take `mark` seconds, and whose usual ones `median`.
fn judge(
    seen: &Seen,
    evidence: Evidence,
    times: Option<[f64; 2]>,
    is_lossless: bool,
) -> Option<(State, String)> {
    if seen.is_dark() {
        return Some((State::Dark, "answers no SYN".into()));
    } else if let Some(share) = evidence.failing() {
        return Some((
            State::Failing,
            format!("refuses {} of its connections, or ends them without a reply", percent(share)),
        ));
    } else if let Some(share) = evidence.lossy(seen.is_avoided_as(Ailment::Lossy)) {
        return is_lossless.then(|| {
            (State::Lossy, format!("needs {} of its requests sent again", percent(share)))
        });
    }
    let (own, [mark, median]) = (evidence.time(), times?);
    // A client may send data that needs no answer, so some long waits alone prove nothing.
    let best = evidence.fastest.min(own).max(evidence.silence);
    let exceeds = |time: f64, more| best > SLOW * time && best > time + more;
    let is_slow = evidence.is_telling() && (exceeds(median, NOTICEABLE) || exceeds(mark, GLARING));
    let has_hung = evidence.latency().is_some()
        && evidence.silence >= HUNG[0]
        && evidence.questions >= HUNG[1];
    if has_hung && !is_slow {
        return Some((State::Slow, format!("has not answered for {:.0} s", evidence.silence)));
    }
    (is_slow || seen.is_avoided_as(Ailment::Slow)).then(|| {
        let text = if evidence.silence >= own {
            format!("has not answered for {own:.0} s, and its peers answer in {}", time(mark))
        } else {
            format!("answers in {}, and its peers in {}", time(own), time(mark))
        };
        (State::Slow, text)
    })
}

/// One for each Service and state. What a dark or a lossy zone explains is left out.
pub(super) fn problems(
    all: &Ports,
    is_lit: impl Fn(Option<&str>) -> bool,
    is_sound: impl Fn(Option<&str>) -> bool,
) -> Vec<Problem> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for ((service, ..), backends) in all {
        let lit = backends.iter().filter(|it| is_lit(it.1.zone()));
        let lit: Vec<_> =
            lit.map(|(address, seen)| (address, seen, seen.evidence(&is_sound))).collect();
        let peers =
            lit.iter().map(|it| it.2).filter(|it| it.latency().is_some() && it.failing().is_none());
        let mut times: Vec<_> = peers.map(|it| it.time()).collect();
        times.sort_by(f64::total_cmp);
        // A whole zone may be slow, so the mark is the lower third.
        let times = times.len().checked_sub(1).map(|last| [times[last / 3], times[last / 2]]);
        for (address, seen, evidence) in lit {
            if let Some((state, text)) = judge(seen, evidence, times, is_sound(seen.zone())) {
                found.entry((service, state)).or_default().push(format!("{} {text}", address.ip()));
            }
        }
    }
    let problem = |((service, state), mut texts): ((&String, State), Vec<String>)| {
        if let rest @ 1.. = texts.len().saturating_sub(MOST_NAMED) {
            texts.splice(MOST_NAMED.., [format!("and {rest} more")]);
        }
        Problem::new(Kind::Service, service, state, texts.join("; "))
    };
    found.into_iter().map(problem).collect()
}
