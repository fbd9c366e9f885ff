80612a1f78f86861 {"day":"2027-01-01","name":"ann","model":"chat","requests":2,"reused_tokens":188,"evaluated_tokens":203,"generated_tokens":8}
