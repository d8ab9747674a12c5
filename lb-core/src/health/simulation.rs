//! Twenty nodes in one zone decide alone, second by second. Their shares come from `select`.

use lb_common::{Algorithm, Protocol, Vitals, Weighting};

use super::Group;
use crate::{
    model::{Family, ServicePort, Slice, SliceEndpoint, SlicePort, Viewpoint},
    overload::real,
    select::{SlicesByPort, select},
    steering::{Health, Steering},
};

const NODES: usize = 20;
const RATE: u32 = 30;

#[derive(Clone, Copy, Debug)]
enum Conduct {
    /// It replies after so many seconds.
    Takes(f64),
    /// It takes ever longer as it nears so many connections a second.
    Queues(f64),
    Hangs,
    /// It accepts, in a protocol that has no requests.
    Accepts,
    Refuses,
    Dark,
    /// It answers only this share of the SYNs, as a policy denies the other clients.
    Denies(f64),
    /// It loses this share of the packets.
    Loses(f64),
}

const WELL: Conduct = Conduct::Takes(0.005);

#[derive(Clone, Default)]
struct Node {
    group: Group,
    vitals: Vec<Vitals>,
    /// When each reply is due, its backend and its delay.
    replies: Vec<(f64, usize, f64)>,
}

struct World {
    random: fastrand::Rng,
    /// The first `near` endpoints are hinted for the nodes' zone.
    slice: Slice,
    near: usize,
    nodes: Vec<Node>,
    second: f64,
    loads: Vec<f64>,
}

impl World {
    fn new(seed: u64, near: usize, far: usize) -> Self {
        let endpoint = |number: usize| SliceEndpoint {
            for_zones: [if number < near { "a" } else { "b" }.into()].into(),
            ..SliceEndpoint::at([10, 0, 0, number.try_into().unwrap()].into())
        };
        let ports = vec![SlicePort { name: "".into(), protocol: Protocol::TCP, port: 80 }];
        let slice =
            Slice { ports, endpoints: (0..near + far).map(endpoint).collect(), ..Slice::default() };
        let node = Node { vitals: vec![Vitals::default(); near + far], ..Node::default() };
        Self {
            random: fastrand::Rng::with_seed(seed),
            slice,
            near,
            nodes: vec![node; NODES],
            second: 0.0,
            loads: vec![0.0; near + far],
        }
    }

    /// Returns each backend's share of that second's connections, as the nodes mean it to be.
    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "the delays are short"
    )]
    fn step(&mut self, conduct: &[Conduct]) -> Vec<f64> {
        let ports =
            [ServicePort { name: "".into(), protocol: Protocol::TCP, port: 80, node_port: None }];
        let (slices, here) =
            (SlicesByPort::new(&ports, [&self.slice]), Viewpoint { name: "", zone: Some("a") });
        let [mut loads, mut meant] = [0; 2].map(|_| vec![0.0; conduct.len()]);
        for Node { group, vitals, replies } in &mut self.nodes {
            let mut health = Health::GOOD;
            group.add_to(&mut health);
            let steering =
                Steering { algorithm: Algorithm::ADAPTIVE, health: &health, ..Steering::default() };
            let selection = select(&ports[0], Family::V4, &slices, here, &steering);
            (0..conduct.len()).for_each(|it| meant[it] += selection.share(it) / real(NODES));
            for _ in 0..RATE {
                let mut draw = self.random.f64();
                let is_drawn = |it: &usize| {
                    draw -= selection.share(*it);
                    draw < 0.0
                };
                let to = (0..conduct.len()).find(is_drawn).unwrap_or(0);
                let (vitals, is_spare) = (
                    &mut vitals[to],
                    selection
                        .shares
                        .as_ref()
                        .is_some_and(|it| it[to].weighting.contains(Weighting::SPARE)),
                );
                (loads[to], vitals.syns, vitals.is_spare) =
                    (loads[to] + 1.0, vitals.syns + 1, is_spare.into());
                vitals.is_drawn = 1;
                let delay = match conduct[to] {
                    Conduct::Refuses => {
                        vitals.failed += 1;
                        continue;
                    }
                    Conduct::Accepts => {
                        vitals.accepted += 1;
                        continue;
                    }
                    Conduct::Denies(share) if self.random.f64() < share => 0.005,
                    Conduct::Dark | Conduct::Denies(_) => continue,
                    Conduct::Takes(time) => time,
                    Conduct::Queues(capacity) => {
                        0.005 / (1.0 - self.loads[to] / capacity).max(0.02)
                    }
                    Conduct::Hangs => f64::INFINITY,
                    Conduct::Loses(share) => {
                        let [handshake, request] =
                            [0; 2].map(|_| u32::from(self.random.f64() < share));
                        vitals.retransmitted += handshake + request;
                        0.005 + 0.2 * f64::from(request)
                    }
                } * (0.5 + self.random.f64());
                (vitals.accepted, vitals.requests) = (vitals.accepted + 1, vitals.requests + 1);
                replies.push((self.second + self.random.f64() + delay, to, delay));
            }
            for (_, from, delay) in replies.extract_if(.., |it| it.0 < self.second + 1.0) {
                vitals[from].replies += 1;
                vitals[from].logarithms += Vitals::logarithm((delay * 1e6) as u32);
            }
            let all = selection.all.iter().map(|it| it.address).zip(vitals.iter().copied());
            group.observe(all.filter(|it| it.1.syns > 0));
        }
        (self.second, self.loads) = (self.second + 1.0, loads);
        meant
    }

    /// The lowest and the highest share of the near backends in `watched` seconds, after some to settle.
    fn run(&mut self, [near, far]: [Conduct; 2], settling: usize, watched: usize) -> [f64; 2] {
        let conduct: Vec<_> =
            (0..self.loads.len()).map(|it| if it < self.near { near } else { far }).collect();
        let shares: Vec<f64> = (0..settling + watched)
            .map(|_| self.step(&conduct)[..self.near].iter().sum())
            .collect();
        shares[settling..].iter().fold([1.0, 0.0], |[low, high], it| [it.min(low), it.max(high)])
    }
}

const SHAPES: [(usize, usize); 4] = [(1, 2), (2, 4), (2, 1), (3, 2)];

#[test]
fn a_zone_that_ails_loses_its_clients_within_ten_seconds_and_is_back_within_thirty() {
    let ailments = [
        Conduct::Takes(0.05),
        Conduct::Takes(2.0),
        Conduct::Hangs,
        Conduct::Refuses,
        Conduct::Loses(0.08),
        Conduct::Dark,
    ];
    let mut faults = Vec::new();
    for (seed, ailing) in (1..).zip(ailments) {
        for ((near, far), warm_up) in SHAPES.into_iter().flat_map(|it| [(it, 0), (it, 20)]) {
            let mut world = World::new(seed, near, far);
            let [before, _] = world.run([WELL; 2], 0, warm_up);
            let [_, meanwhile] = world.run([ailing, WELL], 9, 40);
            let [after, _] = world.run([WELL; 2], 29, 10);
            if before < 0.95 || meanwhile >= 0.15 || after < 0.95 {
                faults.push(format!("{ailing:?} {near}+{far} after {warm_up} s: {before:.2} {meanwhile:.2} {after:.2}"));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn nothing_moves_when_all_are_slow() {
    let mut faults = Vec::new();
    for slow in [Conduct::Takes(0.05), Conduct::Takes(2.0), Conduct::Hangs] {
        for ((near, far), warm_up) in SHAPES.into_iter().flat_map(|it| [(it, 0), (it, 20)]) {
            let mut world = World::new(1, near, far);
            world.run([WELL; 2], 0, warm_up);
            let [at_first, later] = [10, 40].map(|seconds| world.run([slow; 2], 0, seconds)[0]);
            // A search takes a tenth for two seconds.
            if at_first < 0.85 || later < 0.89 {
                faults.push(format!(
                    "{slow:?} {near}+{far} after {warm_up} s: {at_first:.2} {later:.2}"
                ));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn a_backend_that_refuses_gets_little_and_one_that_answers_at_once_no_more_than_the_others() {
    for count in [4, 6] {
        let (mut world, mut conduct) = (World::new(1, count, 0), vec![Conduct::Takes(0.02); count]);
        conduct[..2].copy_from_slice(&[Conduct::Refuses, Conduct::Takes(0.0001)]);
        for shares in (0..60).map(|_| world.step(&conduct)).skip(5) {
            assert!(shares[0] < 0.05 && shares[1] < 1.05 / real(count - 1), "{shares:?}");
        }
    }
}

#[test]
fn a_zone_that_is_slow_by_its_own_load_sheds_some_and_does_not_swing() {
    for (seed, capacity) in [(1, 150.0), (2, 250.0), (3, 330.0)] {
        let [lowest, highest] =
            World::new(seed, 2, 4).run([Conduct::Queues(capacity), WELL], 60, 240);
        assert!(
            lowest > 0.15 && highest < 0.95 && highest - lowest < 0.15,
            "{capacity}: {lowest} to {highest}"
        );
    }
}

#[test]
fn refusals_count_in_a_protocol_without_replies_too() {
    for well in [Conduct::Accepts, Conduct::Hangs] {
        let mut world = World::new(1, 1, 2);
        let [_, meanwhile] = world.run([Conduct::Refuses, well], 9, 20);
        let [after, _] = world.run([well; 2], 29, 10);
        assert!(meanwhile < 0.05 && after > 0.95, "{well:?}: {meanwhile} {after}");
    }
}

#[test]
fn clients_that_a_policy_denies_move_little() {
    for share in [0.0, 0.1, 0.5] {
        let [lowest, _] = World::new(1, 2, 4).run([Conduct::Denies(share); 2], 0, 120);
        assert!(lowest > 0.85, "{share}: {lowest}");
    }
}

#[test]
fn backends_that_are_only_far_away_take_over_as_fast() {
    for far in [0.005, 0.08].map(Conduct::Takes) {
        let mut world = World::new(1, 2, 2);
        world.run([Conduct::Takes(0.001), far], 0, 60);
        let [_, meanwhile] = world.run([Conduct::Refuses, far], 9, 20);
        assert!(meanwhile < 0.15, "{far:?}: {meanwhile}");
    }
    let mut world = World::new(1, 2, 2);
    world.run([Conduct::Takes(0.001), WELL], 0, 60);
    let mut findings = world.nodes.iter().flat_map(|it| it.group.findings());
    assert!(findings.all(|it| it.1.ailment.is_none()));
}

#[test]
fn a_restart_gives_an_outlier_little_back() {
    for ailing in [Conduct::Takes(0.05), Conduct::Takes(2.0), Conduct::Hangs, Conduct::Refuses] {
        let mut world = World::new(1, 2, 2);
        world.run([ailing, WELL], 0, 20);
        for Node { group, vitals, .. } in &mut world.nodes {
            let (old, mut health) = (std::mem::take(group), Health::GOOD);
            old.add_to(&mut health);
            for ((address, _), vitals) in old.findings().zip(vitals) {
                group.resume(address, *vitals, health.weights.get(&address).map_or(1.0, |it| *it));
            }
        }
        let [_, highest] = world.run([ailing, WELL], 0, 30);
        assert!(highest < 0.15, "{ailing:?}: {highest}");
    }
}
