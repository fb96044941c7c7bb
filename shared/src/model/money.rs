use std::{fmt, iter::Sum, ops, str::FromStr};

use rust_decimal::Decimal;
use serde::{Deserialize, Deserializer, de};

/// An exact amount of US dollars, serialized as a decimal string such as `"0.50"`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, schemars::JsonSchema)]
#[schemars(inline)]
pub struct Usd(#[schemars(with = "String", regex(pattern = r"^-?[0-9]{1,10}(\.[0-9]{1,18})?$"))] Decimal);

impl Usd {
    /// Zero dollars.
    pub const ZERO: Self = Self(Decimal::ZERO);

    /// Returns the cost of `tokens`, where `self` is the price of one million tokens.
    #[doc(hidden)]
    pub fn per_million(self, tokens: u64) -> Self {
        Self(self.0 * Decimal::from_i128_with_scale(tokens.into(), 6))
    }

    /// Rounds toward zero, at 12 decimal places.
    pub(crate) fn divide(self, divisor: u32) -> Self {
        Self((self.0 / Decimal::from(divisor)).trunc_with_scale(12))
    }

    /// Returns the number of decimal places, excluding trailing zeros.
    #[doc(hidden)]
    pub fn decimal_places(self) -> u32 {
        self.0.normalize().scale()
    }
}

impl ops::Add for Usd {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl ops::Sub for Usd {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 - other.0)
    }
}

impl Sum for Usd {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, ops::Add::add)
    }
}

impl fmt::Display for Usd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.normalize().fmt(f)
    }
}

const EXPECTED_FORMAT: &str = "a decimal amount in quotes, such as \"0.50\"";

impl FromStr for Usd {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let amount = Decimal::from_str_exact(text).or_else(|_| Decimal::from_scientific(text)).ok();
        // With at most 10 integer digits, addition is exact to 18 decimal places.
        let bounded = amount.filter(|amount| amount.abs() < Decimal::from(10_000_000_000_u64));
        bounded.map(Self).ok_or_else(|| {
            format!("invalid amount {text:?}: expected {EXPECTED_FORMAT}, with at most 10 integer digits")
        })
    }
}

impl serde::Serialize for Usd {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Usd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct UsdVisitor;

        impl de::Visitor<'_> for UsdVisitor {
            type Value = Usd;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(EXPECTED_FORMAT)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Usd, E> {
                text.parse().map_err(E::custom)
            }
        }

        deserializer.deserialize_str(UsdVisitor)
    }
}

impl From<Decimal> for Usd {
    fn from(amount: Decimal) -> Self {
        Self(amount)
    }
}

impl From<Usd> for Decimal {
    fn from(amount: Usd) -> Self {
        amount.0.normalize()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn parsing_normalizes_and_enforces_the_range() {
        let maximum = "9999999999.999999999999999999";
        for (text, expected) in [
            ("0.50", Some("0.5")),
            ("100", Some("100")),
            ("-0.0", Some("0")),
            ("1.5e-7", Some("0.00000015")),
            (maximum, Some(maximum)),
            ("10000000000", None),
            ("-1e10", None),
            ("0.00000000000000000000000000001", None),
            ("$1", None),
            ("NaN", None),
            ("", None),
        ] {
            assert_eq!(text.parse::<Usd>().ok().map(|amount| amount.to_string()).as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn json_amounts_are_strings_and_never_numbers() {
        let amounts: Vec<Usd> = serde_json::from_str(r#"["0.1", "0.20"]"#).unwrap();
        assert_eq!(serde_json::to_string(&amounts.into_iter().sum::<Usd>()).unwrap(), r#""0.3""#);
        assert!(serde_json::from_str::<Usd>("0.1").unwrap_err().to_string().contains("in quotes"));
    }

    proptest! {
        #![proptest_config(crate::test_support::seeded_config())]

        /// Prices have up to 12 decimal places and are below $100,000; token counts fit `u32`.
        #[test]
        fn costs_equal_integer_arithmetic(calls in prop::collection::vec((0..10_i128.pow(17), any::<u32>()), 0..20)) {
            let scale = |units, decimals| Usd(Decimal::from_i128_with_scale(units, decimals));
            let total: Usd = calls.iter().map(|&(price, tokens)| scale(price, 12).per_million(tokens.into())).sum();
            let expected = calls.iter().map(|&(price, tokens)| price * i128::from(tokens)).sum();
            prop_assert_eq!(total, scale(expected, 18));
            prop_assert_eq!(total - scale(1, 18), scale(expected - 1, 18));
        }

        #[test]
        fn text_round_trips(text in r"-?[1-9][0-9]{0,9}\.[0-9]{0,17}[1-9]") {
            prop_assert_eq!(text.parse::<Usd>().unwrap().to_string(), text);
        }
    }
}
