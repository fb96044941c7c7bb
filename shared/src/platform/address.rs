//! Restricts requests for a tenant's URL to public internet addresses.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::LazyLock,
};

use ipnet::IpNet;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use url::{Host, Url};

use crate::model::limits;

/// IANA's special-purpose blocks. IPv6 outside 2000::/3 is rejected entirely.
static RESERVED_BLOCKS: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 \
     192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
     2001::/23 2001:db8::/32 2002::/16 3fff::/20"
        .split_whitespace()
        .map(|block| block.parse().expect("a valid CIDR block"))
        .collect()
});

pub fn is_public(address: IpAddr) -> bool {
    if let IpAddr::V6(v6) = address {
        match v6.segments() {
            // IPv4-mapped and NAT64 addresses are classified by their embedded IPv4 address.
            [0, 0, 0, 0, 0, 0xffff, ..] | [0x64, 0xff9b, 0, 0, 0, 0, ..] => {
                return is_public(Ipv4Addr::from_bits(v6.to_bits() as u32).into());
            }
            [first, ..] if first & 0xe000 != 0x2000 => return false,
            _ => {}
        }
    }
    !RESERVED_BLOCKS.iter().any(|block| block.contains(&address))
}

/// The reason that a URL is rejected. The message omits the URL, which is tenant content.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum UrlError {
    #[error("the URL must be absolute and at most 2,048 bytes long")]
    Malformed,
    #[error("the URL must use https")]
    NotHttps,
    #[error("the URL must not contain a user name or password")]
    Credentials,
    #[error("the URL's host is not a public address")]
    NotPublic,
}

/// Validates a URL without a DNS lookup. The URL parser normalizes every notation of an IP address.
pub fn check_url(text: &str, allow_private: bool) -> Result<Url, UrlError> {
    let url = Url::parse(text).ok().filter(|_| text.len() <= limits::URL_BYTES).ok_or(UrlError::Malformed)?;
    if url.scheme() != "https" && !(allow_private && url.scheme() == "http") {
        return Err(UrlError::NotHttps);
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err(UrlError::Credentials);
    }
    let is_public_host = match url.host().ok_or(UrlError::Malformed)? {
        Host::Ipv4(address) => is_public(address.into()),
        Host::Ipv6(address) => is_public(address.into()),
        Host::Domain(name) => name
            .trim_end_matches('.')
            .rsplit_once('.')
            .is_some_and(|(_, tld)| !matches!(tld, "localhost" | "local" | "localdomain" | "internal")),
    };
    if is_public_host || allow_private { Ok(url) } else { Err(UrlError::NotPublic) }
}

/// The HTTP client's DNS resolver, so that the client connects to the same addresses that were validated.
pub struct PublicResolver;

impl Resolve for PublicResolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let addresses: Vec<_> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            if addresses.iter().all(|address| is_public(address.ip())) {
                Ok(Box::new(addresses.into_iter()) as Addrs)
            } else {
                Err(UrlError::NotPublic.into())
            }
        })
    }
}

/// Whether a request failed because [`PublicResolver`] rejected its host, and not because of a transient error.
pub fn is_blocked_address(error: &reqwest::Error) -> bool {
    std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source())
        .any(|cause| cause.is::<UrlError>())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn addresses_are_classified_at_block_boundaries() {
        let public = "9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 223.255.255.255 \
                      2001:200:: 2003::";
        let reserved = "0.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.1 169.254.0.0 172.16.0.0 \
                        172.31.255.255 192.168.0.1 198.19.255.255 224.0.0.0 255.255.255.255 \
                        :: ::1 fc00:: fe80::1 ff02::1 2001:1ff:: 2001:db8:: 2002:: 3fff:: 4000:: 64:ff9b:1::";
        for (addresses, expected) in [(public, true), (reserved, false)] {
            for address in addresses.split_whitespace() {
                assert_eq!(is_public(address.parse().unwrap()), expected, "{address}");
            }
        }
    }

    #[test]
    fn urls_are_validated_with_and_without_allow_private() {
        let too_long = format!("https://example.com/{}", "a".repeat(limits::URL_BYTES));
        for (url, expected_error, is_valid_if_private_allowed) in [
            ("https://example.com:8443/hook", None, true),
            ("http://example.com/", Some(UrlError::NotHttps), true),
            ("ftp://example.com/", Some(UrlError::NotHttps), false),
            ("https://user@example.com/", Some(UrlError::Credentials), false),
            ("https://localhost/", Some(UrlError::NotPublic), true),
            ("https://service.INTERNAL./", Some(UrlError::NotPublic), true),
            ("https://0x7f.1/", Some(UrlError::NotPublic), true),
            ("https://[::1]/", Some(UrlError::NotPublic), true),
            ("/hook", Some(UrlError::Malformed), false),
            (&too_long, Some(UrlError::Malformed), false),
        ] {
            assert_eq!(check_url(url, false).err(), expected_error, "{url}");
            assert_eq!(check_url(url, true).is_ok(), is_valid_if_private_allowed, "{url}");
        }
    }

    proptest! {
        #![proptest_config(crate::test_support::seeded_config())]

        #[test]
        fn an_embedded_ipv4_address_keeps_its_classification(address in any::<u32>().prop_map(Ipv4Addr::from_bits)) {
            for prefix in ["::ffff:", "64:ff9b::"] {
                prop_assert_eq!(is_public(format!("{prefix}{address}").parse().unwrap()), is_public(address.into()));
            }
        }
    }
}
