//! Requests to the kernel over netlink, one at a time.

use std::{io, net::IpAddr};

use anyhow::{Context, Result, bail};
use netlink_packet_core::{
    DecodeError, DefaultNla, Emitable, NLA_F_NESTED, NLA_HEADER_SIZE, NLM_F_ACK, NLM_F_DUMP,
    NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage,
    NetlinkPayload, NetlinkSerializable, NlasIterator,
};
use netlink_sys::{Socket, SocketAddr};

const DUMP_ATTEMPTS: usize = 20;
/// The kernel fills a dump's messages up to the size of the reader's buffer, and at most this.
const DUMP_BUFFER: usize = 32 * 1024;

pub(crate) struct Netlink(Socket);

impl Netlink {
    pub(crate) fn open(protocol: isize) -> Result<Self> {
        let mut socket = Socket::new(protocol).context("cannot open a netlink socket")?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self(socket))
    }

    /// A consistent list. One that a change interrupted could leave out something that is there.
    pub(crate) fn dump<M>(&self, request: &M) -> Result<Vec<M>>
    where
        M: NetlinkSerializable + NetlinkDeserializable + Clone,
    {
        self.dump_as(request)
    }

    /// [`Self::dump`], with replies of another type.
    pub(crate) fn dump_as<R: NetlinkDeserializable>(
        &self,
        request: &(impl NetlinkSerializable + Clone),
    ) -> Result<Vec<R>> {
        for _ in 0..DUMP_ATTEMPTS {
            if let Some(replies) = self.exchange(request.clone(), NLM_F_DUMP)? {
                return Ok(replies);
            }
        }
        bail!("the list kept changing while it was read")
    }

    /// The replies to a single request. A refusal is an [`io::Error`].
    pub(crate) fn request<M: NetlinkSerializable + NetlinkDeserializable>(
        &self,
        request: M,
    ) -> Result<Vec<M>> {
        Ok(self.exchange(request, NLM_F_ACK)?.unwrap_or_default())
    }

    /// Asks for a change, with these flags too.
    pub(crate) fn change(&self, request: impl NetlinkSerializable, flags: u16) -> Result<()> {
        self.exchange::<Raw>(request, NLM_F_ACK | flags).map(drop)
    }

    fn exchange<M: NetlinkDeserializable>(
        &self,
        request: impl NetlinkSerializable,
        flags: u16,
    ) -> Result<Option<Vec<M>>> {
        let mut header = NetlinkHeader::default();
        header.flags = NLM_F_REQUEST | flags;
        let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(request));
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;

        let (mut replies, mut consistent) = (Vec::new(), true);
        loop {
            bytes.clear();
            bytes.reserve(DUMP_BUFFER);
            let len = self.0.recv(&mut bytes, libc::MSG_PEEK | libc::MSG_TRUNC)?;
            bytes.clear();
            bytes.reserve(len);
            self.0.recv(&mut bytes, 0)?;
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let reply = NetlinkMessage::<M>::deserialize(rest)
                    .context("cannot read the kernel's reply")?;
                rest = rest
                    .get((reply.header.length as usize).next_multiple_of(4)..)
                    .unwrap_or_default();
                consistent &= reply.header.flags & NLM_F_DUMP_INTR == 0;
                match reply.payload {
                    NetlinkPayload::InnerMessage(inner) => replies.push(inner),
                    NetlinkPayload::Error(error) if error.code.is_some() => bail!(error.to_io()),
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        bail!(io::Error::from_raw_os_error(-done.code))
                    }
                    _ => return Ok(consistent.then_some(replies)),
                }
            }
        }
    }
}

/// The number of the kernel's refusal, if that is what `error` is.
pub(super) fn errno(error: &anyhow::Error) -> Option<i32> {
    error.downcast_ref().and_then(io::Error::raw_os_error)
}

/// A run of attributes. Only those that are asked for are decoded, so no other can be too odd.
#[derive(Clone, Copy, Default)]
pub(crate) struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// Each attribute's kind and value.
    pub(crate) fn iter(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        NlasIterator::new(self.0).map_while(Result::ok).filter_map(|it| {
            let (kind, len) = (it.kind(), usize::from(it.length()));
            Some((kind, it.into_inner().get(NLA_HEADER_SIZE..len)?))
        })
    }

    /// The value at the end of a path of nested attributes.
    pub(crate) fn value(self, path: &[u16]) -> Option<&'a [u8]> {
        path.iter().try_fold(self.0, |bytes, wanted| {
            let found = Attributes(bytes).iter().find(|(kind, _)| *kind == wanted & !NLA_F_NESTED);
            found.map(|(_, value)| value)
        })
    }

    /// What is nested at the end of a path, which may be nothing.
    pub(crate) fn nested(self, path: &[u16]) -> Self {
        Self(self.value(path).unwrap_or_default())
    }

    pub(crate) fn array<const N: usize>(self, path: &[u16]) -> Option<[u8; N]> {
        self.value(path)?.try_into().ok()
    }

    /// A number in the host's byte order, as routing messages have them.
    pub(crate) fn number(self, path: &[u16]) -> Option<u32> {
        self.array(path).map(u32::from_ne_bytes)
    }

    /// A number in the network's byte order, as netfilter's messages have them.
    pub(crate) fn big_endian(self, path: &[u16]) -> Option<u32> {
        self.array(path).map(u32::from_be_bytes)
    }

    pub(crate) fn ip(self, path: &[u16]) -> Option<IpAddr> {
        self.array::<4>(path).map(IpAddr::from).or_else(|| self.array::<16>(path).map(IpAddr::from))
    }

    pub(crate) fn text(self, path: &[u16]) -> Option<String> {
        self.value(path).map(c_text)
    }
}

/// Text that ends with a zero. To the kernel a name is any bytes.
pub(super) fn c_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into()
}

/// A message with a header of `N` bytes, and attributes that are not decoded yet.
#[derive(Clone)]
pub(crate) struct Raw<const N: usize = 4> {
    pub kind: u16,
    pub header: [u8; N],
    pub attributes: Vec<u8>,
}

impl<const N: usize> Raw<N> {
    /// A request with a header of zeros.
    pub(crate) fn new(kind: u16, attributes: &[Vec<u8>]) -> Self {
        Self { kind, header: [0; N], attributes: attributes.concat() }
    }

    /// The same, for the address family with which nearly every header begins.
    pub(crate) fn of_family(mut self, family: u8) -> Self {
        self.header[0] = family;
        self
    }

    pub(crate) fn attributes(&self) -> Attributes<'_> {
        Attributes(&self.attributes)
    }

    /// The 32 bits at this offset of the header.
    pub(crate) fn word(&self, at: usize) -> u32 {
        bytemuck::pod_read_unaligned(&self.header[at..at + 4])
    }
}

impl<const N: usize> NetlinkSerializable for Raw<N> {
    fn message_type(&self) -> u16 {
        self.kind
    }

    fn buffer_len(&self) -> usize {
        N + self.attributes.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&[&self.header[..], &self.attributes[..]].concat());
    }
}

impl<const N: usize> NetlinkDeserializable for Raw<N> {
    type Error = DecodeError;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        let too_short = || DecodeError::buffer_too_small(payload.len(), N);
        let (start, rest) = payload.split_first_chunk::<N>().ok_or_else(too_short)?;
        Ok(Self { kind: header.message_type, header: *start, attributes: rest.to_vec() })
    }
}

/// One attribute, encoded.
pub(super) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let attribute = DefaultNla::new(kind, value.to_vec());
    let mut bytes = vec![0; attribute.buffer_len()];
    attribute.emit(&mut bytes);
    bytes
}
