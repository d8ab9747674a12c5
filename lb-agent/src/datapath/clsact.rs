//! TC filters on a clsact qdisc, for kernels without TCX. A filter needs no pin to outlive the
//! agent, and is replaced in one step.

use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Context, Result, bail, ensure};
use lb_common::Side;
use netlink_packet_core::{
    DecodeError, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, NetlinkDeserializable, NetlinkHeader,
};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcHeader, TcMessage, TcOption},
};
use netlink_sys::protocols::NETLINK_ROUTE;

use crate::netlink::{Netlink, errno};

/// Tells our filters from other owners'.
const HANDLE: TcHandle = TcHandle { major: 0x7a6c, minor: 0x6200 };
const EVERY_PROTOCOL: u16 = 3_u16.to_be();
/// Filters of different kinds cannot share a priority, so we take the first that will have us.
const PRIORITIES: std::ops::RangeInclusive<u32> = 1..=64;
const SIDES: [Side; 2] = [Side::INGRESS, Side::EGRESS];

/// Only the header is read, so that no filter is of too strange a kind.
struct Filter(TcHeader);

impl NetlinkDeserializable for Filter {
    type Error = DecodeError;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        TcHeader::parse(payload).map(Self)
    }
}

fn on_side(index: u32, side: Side) -> TcMessage {
    let mut message = TcMessage::with_index(index.cast_signed());
    let minor = if side == Side::INGRESS { TcHandle::MIN_INGRESS } else { TcHandle::MIN_EGRESS };
    message.header.parent = TcHandle { major: TcHandle::CLSACT.major, minor };
    message
}

fn qdisc(index: u32) -> TcMessage {
    let mut message = TcMessage::with_index(index.cast_signed());
    message.header.parent = TcHandle::CLSACT;
    message.header.handle = TcHandle { major: TcHandle::CLSACT.major, minor: 0 };
    message.attributes.push(TcAttribute::Kind("clsact".into()));
    message
}

/// The kernel lists each priority too, as a filter with no handle.
fn filters(index: u32, side: Side) -> Result<Vec<Filter>> {
    Netlink::open(NETLINK_ROUTE)?
        .dump_as(&Message::GetTrafficFilter(on_side(index, side)))
        .context("cannot list TC filters")
}

fn ours(filters: &[Filter]) -> Option<&TcHeader> {
    filters.iter().map(|it| &it.0).find(|it| it.handle == HANDLE)
}

/// Whether our filter is on this side of the device.
pub fn is_attached(index: u32, side: Side) -> Result<bool> {
    Ok(ours(&filters(index, side)?).is_some())
}

/// Whether someone else has a filter on the device.
pub fn has_foreign_filters(index: u32) -> Result<bool> {
    for side in SIDES {
        let all = filters(index, side)?;
        let priority = ours(&all).map(|it| it.info);
        let is_ours = |Filter(it): &Filter| {
            Some(it.info) == priority && [HANDLE, TcHandle::UNSPEC].contains(&it.handle)
        };
        if !all.iter().all(is_ours) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Gives the device a clsact qdisc. Returns false if it had one.
pub fn add_qdisc(index: u32) -> Result<bool> {
    let netlink = Netlink::open(NETLINK_ROUTE)?;
    match netlink.change(Message::NewQueueDiscipline(qdisc(index)), NLM_F_CREATE | NLM_F_EXCL) {
        Ok(()) => return Ok(true),
        Err(error) if errno(&error) == Some(libc::EEXIST) => {}
        Err(error) => {
            return Err(error.context("cannot add a clsact qdisc (is sch_ingress available?)"));
        }
    }
    // The plain ingress qdisc takes the same place, and would run an egress filter at ingress.
    let all = netlink.dump(&Message::GetQueueDiscipline(TcMessage::default()))?;
    let is_clsact = |message: &Message| {
        matches!(message, Message::NewQueueDiscipline(it) if it.header.index == index.cast_signed()
            && it.attributes.contains(&TcAttribute::Kind("clsact".into())))
    };
    ensure!(
        all.iter().any(is_clsact),
        "it has an ingress qdisc, which has no egress hook (replace it with clsact, or use Linux \
         6.6 or later)"
    );
    Ok(false)
}

/// Adds our filter, or replaces its program.
pub fn attach(index: u32, side: Side, program: BorrowedFd<'_>) -> Result<()> {
    let held = ours(&filters(index, side)?).map(|it| it.info >> 16);
    for priority in held.map_or(PRIORITIES, |held| held..=held) {
        let mut message = on_side(index, side);
        message.header.handle = HANDLE;
        message.header.info = priority << 16 | u32::from(EVERY_PROTOCOL);
        let options = [
            TcFilterBpfOption::ProgFd(program.as_raw_fd().cast_unsigned()),
            TcFilterBpfOption::ProgName("zonelb".into()),
            TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
        ];
        message.attributes = vec![
            TcAttribute::Kind("bpf".into()),
            TcAttribute::Options(options.map(TcOption::Bpf).into()),
        ];
        let request = Message::NewTrafficFilter(message);
        match Netlink::open(NETLINK_ROUTE)?.change(request, NLM_F_CREATE | NLM_F_REPLACE) {
            Err(error) if errno(&error) == Some(libc::EINVAL) => {}
            result => return result.context("cannot add a TC filter (is cls_bpf available?)"),
        }
    }
    bail!("cannot add a TC filter: other kinds of filter hold the priorities {PRIORITIES:?}")
}

/// Removes our filters, if the device is still there.
pub fn detach(index: u32) -> Result<()> {
    for side in SIDES {
        if let Some(filter) = ours(&filters(index, side)?) {
            let mut message = on_side(index, side);
            (message.header.handle, message.header.info) = (HANDLE, filter.info);
            remove(Message::DelTrafficFilter(message)).context("cannot remove a TC filter")?;
        }
    }
    Ok(())
}

/// Removes the qdisc that we added, unless someone else has come to use it.
pub fn remove_qdisc(index: u32) -> Result<()> {
    if has_foreign_filters(index)? {
        return Ok(());
    }
    remove(Message::DelQueueDiscipline(qdisc(index))).context("cannot remove a clsact qdisc")
}

fn remove(request: Message) -> Result<()> {
    match Netlink::open(NETLINK_ROUTE)?.change(request, 0) {
        Err(error) if matches!(errno(&error), Some(libc::ENODEV | libc::ENOENT | libc::EINVAL)) => {
            Ok(())
        }
        result => result,
    }
}
